"""Training in FP8 against transformers with operands that are rounded apart from the product."""

import json
import math
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from shardline.corpus.rows.example import Example
from shardline.errors import UserError
from shardline.parallel.tensor.fp8 import check_gpu_for_fp8

from support.adapters import save_adapter, with_adapter
from support.baichuan import stored_tensors
from support.engine import Setup, random_steps, relative_errors, shardline_trace, trace_rank_on_dirty_memory
from support.fp8 import in_fp8
from support.jobs import REFERENCE, command, job_arguments, logged, run_job, write_examples
from support.plain import VOCABULARY, load_model, plain_trace

STEPS = random_steps([[17, 30, 5, 1], [23, 9]], VOCABULARY)
FP8 = Setup(fp8=True)


def check_first_gradients(folder, setup, load=load_model):
    """The last bit of a sum can tip a rounding, which tips others. That is rare, so other tokens are then tried."""
    errors = []
    for seed in range(6):
        steps = random_steps([[9, 14, 5, 1]], VOCABULARY, seed)
        ours = shardline_trace(folder, steps, setup, trace_rank_on_dirty_memory)
        theirs = plain_trace(folder, steps, load=partial(in_fp8, load=load, tp=setup.layout[0]))
        errors.append(max(relative_errors(ours.gradients[0], theirs.gradients[0]).values()))
        if errors[-1] < 1e-4:
            break
    print(f"largest error {errors[-1]:.1e}")
    assert errors[-1] < 1e-4, errors  # without FP8 it is over 0.1


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        ("llama", FP8),
        ("llama-biases", replace(FP8, layout=(3, 1, 1), mlp_chunk_tokens=7)),
        ("qwen2-tied", replace(FP8, layout=(2, 2, 2), defer=True)),
        ("qwen3_5", replace(FP8, layout=(2, 1, 1))),
        ("qwen2_moe", replace(FP8, layout=(2, 1, 1))),
    ],
    ids=str,
)
def test_gradients(tiny_model, kind, setup):
    check_first_gradients(tiny_model(kind), setup)


@pytest.mark.parametrize(
    ("layout", "config"),
    [((1, 1, 1), {}), ((2, 2, 1), {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["k_proj"]})],
    ids=["all", "some"],
)
def test_gradients_of_lora(tiny_model, tmp_path, layout, config):
    adapter = save_adapter(tmp_path, tiny_model("llama-biases"), **config)
    check_first_gradients(
        tiny_model("llama-biases"), replace(FP8, layout=layout, adapter=adapter), with_adapter(adapter)
    )


def test_what_saves_memory_changes_no_bit(tiny_model):
    setup = replace(FP8, layout=(1, 2, 1))
    plain = shardline_trace(tiny_model("qwen3_5"), STEPS, setup)
    saving = replace(setup, recompute_layers=1, cheap_layers=1, offloaded_layers=1, defer=True)
    torch.testing.assert_close(
        shardline_trace(tiny_model("qwen3_5"), STEPS, saving).weights, plain.weights, atol=0, rtol=0
    )


def test_only_tp_changes_the_gradients_of_a_real_model_and_by_no_more_than_fp8_does(smollm2):
    tokenizer, chats = (
        AutoTokenizer.from_pretrained(smollm2),
        json.loads((REFERENCE / "data" / "alpaca.json").read_text()),
    )
    ids = np.int32(tokenizer(" ".join(f"{chat['instruction']} {chat['output']}" for chat in chats)).input_ids[:256])
    steps = [[Example(row, row) for row in ids.reshape(4, -1)]]
    trained = frozenset(name for name in stored_tensors(smollm2) if re.search(r"layers\.(0|15|29)\..*proj", name))
    plain = Setup(micro_batch_tokens=256, trained=trained, dtype=torch.bfloat16)

    def distance(one, other):
        return np.median([*relative_errors(one.gradients[0], other.gradients[0]).values()])

    exact = shardline_trace(smollm2, steps, replace(plain, dtype=torch.float32))
    for setup in (plain, replace(plain, fp8=True)):
        others = replace(setup, layout=(1, 2, 2), micro_batch_tokens=64), replace(setup, layout=(3, 1, 1))
        alone, regrouped, split = (shardline_trace(smollm2, steps, each) for each in (setup, *others))
        error, by_rest, by_tp = distance(alone, exact), distance(regrouped, alone), distance(split, alone)
        print(f"{setup}: {error:.1%} from fp32; {by_rest:.1e} by PP, DP and micro-batches; {by_tp:.1%} by TP")
        print(f"its losses: {[trace.losses[0] for trace in (exact, alone, regrouped, split)]}")
        assert by_rest < 1e-3
        assert by_tp < 1.5 * error


@pytest.fixture
def job(tiny_model, tmp_path):
    rows = write_examples(tmp_path / "rows.jsonl", random_steps([[20] * 16], VOCABULARY)[0])
    keys = {"global_batch_size": 4, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "bf16": True}
    return {"model_name_or_path": tiny_model("llama"), "dataset": rows, **keys}


@pytest.mark.parametrize(
    ("layout", "keys"),
    [((1, 1, 2), {}), ((1, 1, 1), {"offload_optimizer": True}), ((2, 1, 1), {"finetuning_type": "lora"})],
    ids=["replicas", "offload", "lora"],
)
def test_a_resumed_run_has_the_same_bits(job, tmp_path, layout, keys):
    """It casts its weights afresh, so a cast that outlived an update would show."""
    one, two = tmp_path / "one", tmp_path / "two"
    run_job(layout, output_dir=one, fp8=True, **job, **keys)
    run_job(layout, output_dir=two, fp8=True, resume_from_checkpoint=one / "checkpoint-2", **job, **keys)
    assert logged(two, "loss") == logged(one, "loss")
    torch.testing.assert_close(*map(stored_tensors, (one, two)), atol=0, rtol=0)


@pytest.mark.parametrize("at_first", [False, True])
def test_a_run_may_switch_when_it_resumes(job, tmp_path, at_first):
    one, two = tmp_path / "one", tmp_path / "two"
    run_job(output_dir=one, fp8=at_first, fp8_backend="te", fp8_enable_fsdp_float8_all_gather=True, **job)
    outcome = run_job(output_dir=two, fp8=not at_first, resume_from_checkpoint=one / "checkpoint-2", **job)
    assert "Planning anew, as `fp8` has changed" in outcome.output
    assert logged(two, "loss")[2] != logged(one, "loss")[2]
    assert logged(two, "loss") == pytest.approx(logged(one, "loss"), rel=0.02)


@pytest.mark.parametrize(("method", "at_first"), [("lora", True), ("full", False)])
def test_the_reference_of_dpo_has_the_precision_of_the_policy(tmp_path, method, at_first):
    """The policy learns nothing here, so any margin is a difference in rounding."""
    job = {"model_name_or_path": REFERENCE / "models" / "qwen2", "stage": "dpo", "finetuning_type": method}
    job |= {"dataset": "pairs_alpaca", "dataset_dir": REFERENCE / "data", "template": "qwen", "cutoff_len": 224}
    job |= {"global_batch_size": 2, "max_steps": 2, "save_steps": 1, "learning_rate": 1e-30, "bf16": True}
    one, two = tmp_path / "one", tmp_path / "two"
    run_job(output_dir=one, fp8=at_first, **job)
    run_job(output_dir=two, fp8=not at_first, resume_from_checkpoint=one / "checkpoint-1", **job)
    for folder in (one, two):
        assert logged(folder, "rewards/margins") == pytest.approx([0, 0], abs=1e-6)
        assert logged(folder, "loss") == pytest.approx([math.log(2)] * 2)
    assert abs(logged(one, "logps/chosen")[1] - logged(two, "logps/chosen")[1]) > 1e-3


def test_a_row_of_zeros_and_an_outlier_give_no_nan(tiny_model, tmp_path):
    model, first = load_model(tiny_model("llama")), STEPS[0][0].ids
    with torch.no_grad():
        model.model.embed_tokens.weight[first[0]] = 0
        model.model.layers[0].mlp.up_proj.weight[5] = 0
        model.model.layers[1].mlp.down_proj.weight[3, 3] = 1e4
    model.save_pretrained(tmp_path)
    ours, plain = shardline_trace(tmp_path, STEPS, FP8), plain_trace(tmp_path, STEPS)
    assert ours.losses == pytest.approx(plain.losses, rel=0.02)
    assert all(value.isfinite().all() for value in ours.weights.values())


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"bf16": False}, "set `bf16: true`"), ({"finetuning_type": "lora", "quantization_bit": 4}, "choose one")],
)
def test_contradictions_are_refused(job, tmp_path, keys, message):
    with pytest.raises(SystemExit, match=message):
        command("train", *job_arguments(output_dir=tmp_path / "out", fp8=True, **job | keys))


def test_an_older_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    with pytest.raises(UserError, match="card has no FP8"):
        check_gpu_for_fp8()


def test_a_plan_for_an_older_gpu_is_refused(job):
    with pytest.raises(SystemExit, match="A100-80G has no FP8"):
        command("plan", "--nodes", 1, "--gpus-per-node", 1, "--gpu", "A100-80G", *job_arguments(fp8=True, **job))
