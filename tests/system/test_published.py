"""The newer Qwen models, from files like their publisher's to results that transformers and PEFT load."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from shardline.parallel.tensor.quantised import Quantisation

from support.adapters import export, quantise_experts, save_adapter
from support.baichuan import stored_tensors
from support.engine import random_steps
from support.jobs import REFERENCE, command, files_in, run_job, write_examples, write_rows
from support.published import PROCESSOR_FILES, RELEASES, load_published, save_published
from support.shard_files import assert_same_bits

EXAMPLES, REJECTED = random_steps([[17, 70, 3, 23], [9, 12, 30, 5]], 600)
LABELS = sum(int((example.labels[1:] != -100).sum()) for example in EXAMPLES)
METHODS = {
    "full": {"finetuning_type": "full"},
    "freeze": {"finetuning_type": "freeze"},
    "lora": {"finetuning_type": "lora"},
    "qlora": {"finetuning_type": "lora", "quantization_bit": 4},
}
TRAINED = {
    "full": lambda name: "visual" not in name,
    "freeze": lambda name: "visual" not in name and ("layers.2" in name or "layers.3" in name),
    "lora": lambda name: "_proj" in name or "shared_expert_gate" in name,
}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def job(tmp_path):
    rows = write_examples(tmp_path / "rows.jsonl", EXAMPLES)
    return {
        **{"dataset": rows, "eval_dataset": rows, "do_eval": True, "output_dir": tmp_path / "out"},
        **{"global_batch_size": 4, "max_steps": 3, "learning_rate": 3e-3, "lr_scheduler_type": "constant"},
    }


def on_pairs(folder):
    def columns(side, example):
        return {f"{side}_input_ids": example.ids.tolist(), f"{side}_labels": example.labels.tolist()}

    rows = (columns("chosen", one) | columns("rejected", other) for one, other in zip(EXAMPLES, REJECTED, strict=True))
    return dict.fromkeys(["dataset", "eval_dataset"], write_rows(folder / "pairs.jsonl", rows))


@torch.no_grad()
def loss_in(model):
    """One example at a time. In evaluation mode, bitsandbytes may repack its weights for another CPU kernel."""
    total = 0
    for ids, labels in (map(torch.tensor, example[:2]) for example in EXAMPLES):
        logits = model.train()(input_ids=ids[None].long(), use_cache=False).logits[0]
        total += F.cross_entropy(logits[:-1], labels[1:].long(), reduction="sum").item()
    return total / LABELS


def final_loss(out):
    results = json.loads((out / "eval_results.json").read_text())
    return (
        -results["eval_logps/chosen"] * len(EXAMPLES) / LABELS
        if "eval_logps/chosen" in results
        else results["eval_loss"]
    )


def assert_serves_like(result, source, trained, dtype=torch.bfloat16):
    """The same tensors and processor, with other values only where `trained` says so."""
    before, after = stored_tensors(source), stored_tensors(result)
    assert after.keys() == before.keys()
    typed = {
        name: x if name.startswith("mtp.") or x.dtype == torch.float32 else x.to(dtype) for name, x in before.items()
    }
    assert {name: x.dtype for name, x in after.items()} == {name: x.dtype for name, x in typed.items()}
    same = [name for name in before if name.startswith("mtp.") or not trained(name)]
    assert_same_bits(*({name: tensors[name] for name in same} for tensors in (after, typed)))
    matrices = [name for name in before.keys() - same if before[name].ndim > 1 or before[name].dtype == torch.float32]
    assert [name for name in matrices if after[name].equal(typed[name])] == []
    assert [files_in(result).get(name) for name in PROCESSOR_FILES] == list(map(files_in(source).get, PROCESSOR_FILES))


@pytest.mark.parametrize("name", RELEASES)
def test_round_trips_keep_every_bit(published_model, tmp_path, name):
    model, first, second, merged = published_model(name), *(tmp_path / each for each in ("first", "second", "merged"))
    command("convert", model, first, "--tp", 3, "--pp", 3)
    command("convert", first, second, "--tp", 4, "--pp", 2)
    command("merge", second, merged)
    command("verify", model, second)
    assert_same_bits(stored_tensors(merged), stored_tensors(model))
    ours, theirs = ({k: v for k, v in files_in(each).items() if "safetensors" not in k} for each in (merged, model))
    assert ours == theirs


def test_a_rank_holds_the_channels_of_its_key_heads(job, tmp_path):
    """With K = 2, N = 4 and heads of size 1, the channels are q0 q1 k0 k1 v0 v1 v2 v3."""
    sizes = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 1,
        "linear_value_head_dim": 1,
    }
    model, name = save_published(tmp_path / "model", "qwen3_5", **sizes), "layers.0.linear_attn.conv1d.weight"
    command("convert", model, tmp_path / "shards", "--tp", 2)
    own = load_file(tmp_path / "shards" / "weights-pp0-tp0.safetensors")
    held = torch.cat([value for key, value in sorted(own.items()) if name in key])
    assert held.equal(stored_tensors(model)[f"model.language_model.{name}"][[0, 2, 4, 5]])
    run_job((2, 1, 1), **job | {"learning_rate": 0, "max_steps": 1}, model_name_or_path=tmp_path / "shards", bf16=True)
    assert_same_bits(stored_tensors(job["output_dir"]), stored_tensors(model))


@pytest.mark.parametrize(
    ("name", "stage", "method", "bf16", "first", "second"),
    [
        ("qwen3_5-tied", "sft", "full", True, (1, 2, 1), (2, 1, 1)),
        slow("qwen3_5_text-nested", "pt", "full", False, (3, 1, 1), (1, 1, 2)),
        slow("qwen3_vl", "dpo", "full", True, (1, 1, 2), (1, 3, 1)),
        slow("qwen3_5", "pt", "freeze", True, (2, 1, 1), (1, 1, 2)),
        slow("qwen3_vl-tied", "sft", "freeze", False, (1, 2, 1), (3, 1, 1)),
        slow("qwen3_5_text", "dpo", "freeze", False, (1, 1, 1), (2, 1, 1)),
        slow("qwen3_vl-tied", "pt", "lora", True, (2, 1, 1), (1, 2, 1)),
        ("qwen3_5_text-nested", "sft", "lora", False, (3, 1, 1), (1, 1, 1)),
        slow("qwen3_5", "dpo", "lora", False, (2, 2, 1), (1, 1, 2)),
        slow("qwen3_5_text", "pt", "qlora", False, (3, 1, 1), (1, 2, 1)),
        slow("qwen3_6", "sft", "qlora", True, (1, 2, 1), (2, 1, 1)),
        slow("qwen3_vl", "dpo", "qlora", False, (1, 1, 1), (2, 1, 1)),
        ("qwen3_moe", "sft", "full", False, (4, 1, 1), (1, 2, 2)),
        slow("qwen3_vl_moe", "pt", "full", True, (1, 1, 2), (2, 2, 1)),
        slow("qwen3_5_moe", "dpo", "full", False, (2, 1, 1), (1, 1, 1)),
        slow("qwen3_next", "pt", "freeze", False, (1, 2, 1), (3, 1, 1)),
        slow("qwen2_moe", "dpo", "lora", False, (1, 1, 2), (2, 1, 1)),
        ("qwen3_5_moe-separate", "sft", "lora", False, (2, 1, 1), (1, 2, 1)),
        slow("qwen3_vl_moe", "pt", "lora", False, (1, 1, 1), (3, 1, 1)),
        slow("qwen3_next", "sft", "qlora", False, (3, 1, 1), (1, 2, 1)),
        slow("qwen3_5_moe_text", "dpo", "qlora", True, (1, 2, 1), (2, 1, 1)),
    ],
    ids=str,
)
def test_a_job_resumes_in_another_layout_and_its_result_loads(
    published_model, job, tmp_path, name, stage, method, bf16, first, second
):
    model, out, whole = published_model(name), job["output_dir"], tmp_path / "whole"
    job |= {"model_name_or_path": model, "stage": stage, "bf16": bf16, **METHODS[method]}
    job |= on_pairs(tmp_path) if stage == "dpo" else {}
    job |= {"lora_target": "all,experts", "moe_aux_loss_coef": 0.01} if RELEASES[name].experts else {}
    output = run_job(first, **job | {"output_dir": whole}, save_steps=1).output
    output += run_job(second, **job, resume_from_checkpoint=whole / "checkpoint-1").output
    assert "mtp" not in output
    tolerance = 0.02 if bf16 else 1e-5
    assert final_loss(out) == pytest.approx(final_loss(whole), abs=tolerance)

    if "lora" in method:
        quantised = {"quantization_config": BitsAndBytesConfig(**NF4), "device_map": "cpu"} if method == "qlora" else {}
        base = load_published(model, **quantised)
        start = loss_in(quantise_experts(base, Quantisation()) if quantised else base)
        trained = PeftModel.from_pretrained(base, out)
        assert_serves_like(export(tmp_path / "merged", model, out), model, TRAINED["lora"])
        load_published(tmp_path / "merged")
    else:
        start, trained = loss_in(load_published(model)), load_published(out)
        assert_serves_like(out, model, TRAINED[method], torch.bfloat16 if bf16 else torch.float32)
        command("merge", out / "checkpoint-3", tmp_path / "merged")
        assert_serves_like(tmp_path / "merged", model, TRAINED[method])
        command("verify", out / "checkpoint-3", out)
    assert loss_in(trained) == pytest.approx(final_loss(out), abs=tolerance)
    assert final_loss(out) < start - 0.2


@pytest.mark.parametrize(
    ("name", "template"), [("qwen3_6", "qwen3_6"), slow("qwen3_5_text-nested", "qwen3_5"), slow("qwen3_vl", "qwen3_vl")]
)
def test_all_is_every_linear_module_of_the_decoder(published_model, job, name, template):
    """As in LLaMA-Factory, with its frozen tower. The data and the template are a user's too."""
    model, out = published_model(name), job["output_dir"]
    job |= {
        "dataset": "chat",
        "dataset_dir": REFERENCE / "data",
        "eval_dataset": None,
        "do_eval": False,
        "max_steps": 1,
    }
    run_job(**job, model_name_or_path=model, stage="sft", finetuning_type="lora", template=template)
    modules = dict(load_published(model).named_modules())
    linear = {path for path, module in modules.items() if "Linear" in type(module).__name__}
    expected = {path for path in linear if "visual" not in path and path != "lm_head"}
    stored = load_file(out / "adapter_model.safetensors")
    assert {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in stored} == expected
    assert set(json.loads((out / "adapter_config.json").read_text())["target_modules"]) == expected
    assert [files_in(out).get(name) for name in PROCESSOR_FILES] == list(map(files_in(model).get, PROCESSOR_FILES))


@pytest.mark.slow
def test_a_tower_that_trains_on_media_is_exported_beside_the_draft_layer(published_model, vision_data, job):
    model, out = published_model("qwen3_5-tied"), job["output_dir"]
    job |= {"dataset": vision_data, "eval_dataset": None, "do_eval": False, "global_batch_size": 8, "max_steps": 1}
    job |= {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
    run_job(**job, model_name_or_path=model, stage="sft", template="qwen3_5", bf16=True)
    assert_serves_like(out, model, lambda name: True)
    load_published(out)


def test_the_convolution_takes_no_lora(published_model, job):
    keys = {"model_name_or_path": published_model("qwen3_5"), "finetuning_type": "lora", "lora_target": "conv1d"}
    output = run_job(**job, **keys, check=False).output
    assert "`lora_target` has `conv1d`" in output
    assert "in_proj_qkv" in output


def test_an_adapter_accepts_its_base_with_the_fp32_tensors_rounded(published_model, job, tmp_path):
    model, rounded = published_model("qwen3_5_text"), tmp_path / "rounded"
    run_job(**job | {"max_steps": 1}, model_name_or_path=model, finetuning_type="lora")
    load_published(model, dtype=torch.bfloat16).save_pretrained(rounded)
    merged = stored_tensors(export(tmp_path / "merged", rounded, job["output_dir"]))
    assert {value.dtype for value in merged.values()} == {torch.bfloat16}


def test_a_published_model_in_the_way_is_moved_aside_whole(published_model, job):
    model = published_model("qwen3_5_text")
    shutil.copytree(model, job["output_dir"])
    run_job(**job | {"max_steps": 1}, model_name_or_path=model, overwrite_output_dir=True)
    assert_same_bits(stored_tensors(job["output_dir"] / "replaced-1"), stored_tensors(model))


def text_class(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "load", "config"),
    [
        ("qwen3_5", load_published, {}),  # with modules in the tower
        ("qwen3_5-tied", text_class, {"modules_to_save": ["linear_attn.norm"]}),
        ("qwen3_5_text", load_published, {"target_modules": ["in_proj_qkv", "in_proj_a", "q_proj"]}),
        ("qwen3_5_text-nested", load_published, {}),
        ("qwen3_vl", load_published, {}),
        ("qwen3_moe", load_published, {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("qwen3_next", load_published, {"target_modules": ["in_proj_ba", "gate_proj", "up_proj"], "use_rslora": True}),
        ("qwen2_moe", load_published, {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}),
        ("qwen3_vl_moe", load_published, {"target_modules": ["q_proj"], "modules_to_save": ["mlp.experts", "gate"]}),
    ],
)
def test_an_adapter_of_pefts_is_exported_and_continued(published_model, job, tmp_path, name, load, config):
    model, out = published_model(name), job["output_dir"]
    adapter = save_adapter(tmp_path / "adapter", model, load=load, **config)
    expected = pytest.approx(loss_in(PeftModel.from_pretrained(load(model), adapter)), abs=1e-5)
    assert loss_in(load_published(export(tmp_path / "merged", model, adapter, infer_dtype="float32"))) == expected
    job |= {"finetuning_type": "lora", "adapter_name_or_path": adapter, "learning_rate": 0, "max_steps": 1}
    run_job((2, 1, 1), **job, model_name_or_path=model)
    assert final_loss(out) == expected
    assert loss_in(PeftModel.from_pretrained(load_published(model), out)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5-tied", "qwen3_5_text-nested", "qwen3_vl-tied"])
def test_a_head_that_an_adapter_unties_is_exported_under_the_sources_names(published_model, job, tmp_path, name):
    model, out = published_model(name), job["output_dir"]
    run_job(**job, model_name_or_path=model, finetuning_type="lora", additional_target="lm_head")
    merged = export(tmp_path / "merged", model, out, infer_dtype="float32")
    assert stored_tensors(merged).keys() == {*stored_tensors(model), "lm_head.weight"}
    assert loss_in(load_published(merged)) == pytest.approx(final_loss(out), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_text", "qwen3_vl-tied", "qwen3_next", "qwen3_5_moe"])
def test_a_model_from_scratch_has_the_published_names(published_model, job, tmp_path, name):
    model, out = shutil.copytree(published_model(name), tmp_path / "model"), job["output_dir"]
    names = {name for name in stored_tensors(model) if not name.startswith("mtp.")}
    for path in model.glob("model*"):
        path.unlink()
    run_job(**job, model_name_or_path=model, train_from_scratch=True)
    command("merge", out / "checkpoint-3", tmp_path / "merged")
    assert stored_tensors(out).keys() == stored_tensors(tmp_path / "merged").keys() == names
    assert loss_in(load_published(out)) == pytest.approx(final_loss(out), abs=1e-5)
