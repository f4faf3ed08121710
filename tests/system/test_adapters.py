"""Jobs that train only part of a model: their adapters, checkpoints and exports."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from support import adapters as support_adapters
from support.adapters import save_adapter, with_adapter
from support.baichuan import stored_tensors
from support.corpus import messages
from support.engine import trainers_logits
from support.jobs import REFERENCE, change_config, command, files_in, logged, run_job, run_on_nodes
from support.plain import load_model

pytestmark = pytest.mark.slow

MODEL, IDS = REFERENCE / "models" / "qwen2", list(range(5, 400, 13))
DPO_ADAPTER = REFERENCE / "adapters" / "dpo-lora"


def logits_of(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([IDS])).logits[0]


def export(out, *adapters, model=MODEL, **keys):
    return support_adapters.export(out, model, *adapters, **{"infer_dtype": "float32"} | keys)


@pytest.mark.parametrize(
    ("keys", "tied"),
    [
        ({"use_rslora": True, "lora_alpha": 3, "lora_dropout": 0.1}, True),
        ({"additional_target": "lm_head,norm"}, False),
    ],
    ids=["tied", "own head"],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_peft_and_the_export_give_the_trainers_logits(chat_job, tmp_path, capsys, keys, tied):
    ours = trainers_logits((2, 2, 1), IDS, output_dir=tmp_path / "out", **chat_job, **keys)
    assert (ours - logits_of(load_model(MODEL))).abs().max() > 0.01
    merged = export(tmp_path / "merged", tmp_path / "out", export_size=2e-4)
    for model in (*(with_adapter(tmp_path / "out" / name)(MODEL) for name in ("", "checkpoint-4")), load_model(merged)):
        torch.testing.assert_close(logits_of(model), ours, atol=1e-4, rtol=0)
    assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] == tied
    assert ("lm_head.weight" not in stored_tensors(merged)) == ("no longer tied" not in capsys.readouterr().out) == tied
    saved = json.loads((tmp_path / "out" / "adapter_config.json").read_text())["modules_to_save"]
    assert saved == (None if tied else ["lm_head", "model.norm"])  # PEFT 0.18 would take `norm` for every layer's too
    assert len(list(merged.glob("model-*.safetensors"))) > 2
    tokenizer = AutoTokenizer.from_pretrained(merged)
    assert tokenizer.eos_token == "<|im_end|>"
    assert tokenizer.eos_token_id in np.ravel(GenerationConfig.from_pretrained(merged).eos_token_id)


def test_a_new_adapter_starts_as_pefts_does_in_every_layout(chat_job, tmp_path):
    job = chat_job | {"max_steps": 1, "learning_rate": 0, "lora_target": "o_proj,gate_proj"}
    for name, layout, seed in (("one", (1, 1, 1), 1), ("six", (3, 2, 1), 1), ("other", (1, 1, 1), 2)):
        run_job(layout, output_dir=tmp_path / name, seed=seed, **job)
    one, six, other = (stored_tensors(tmp_path / name) for name in ("one", "six", "other"))
    torch.testing.assert_close(one, six, atol=0, rtol=0)
    assert not any(value.any() for name, value in one.items() if "lora_B" in name)
    a, other_a = (torch.stack([value for name, value in found.items() if "lora_A" in name]) for found in (one, other))
    assert a.shape[:2] == (8, 8)
    assert len(a.unique()) > 0.99 * a.numel()
    assert not (a == other_a).any()
    assert [a.abs().max(), a.std() * 3**0.5] == pytest.approx([a.shape[2] ** -0.5] * 2, rel=0.03)


def test_with_every_layer_recomputed_every_matrix_changes_within_two_steps(chat_job, tmp_path):
    run_job((1, 2, 1), output_dir=tmp_path, recompute_layers=4, save_steps=1, bf16=True, **chat_job | {"max_steps": 2})
    first, second = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("checkpoint-1", ""))
    assert {value.dtype for value in second.values()} == {torch.float32}
    assert not [name for name in first if torch.equal(first[name], second[name])]


@pytest.mark.parametrize("new", [False, True])
def test_earlier_adapters_are_merged_and_the_last_goes_on(chat_job, tmp_path, new):
    first = save_adapter(tmp_path / "first", MODEL, 0.05)
    second = save_adapter(tmp_path / "second", MODEL, 0.05, r=2, target_modules=["v_proj"])
    keys = {"adapter_name_or_path": f"{first},{second}", "create_new_adapter": new, "output_dir": tmp_path / "out"}
    ours = trainers_logits((2, 1, 1), IDS, **chat_job, **keys)
    stack, model = [first, *[second] * new, tmp_path / "out"], load_model(MODEL)
    for adapter in stack:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    for theirs in (model, load_model(export(tmp_path / "merged", *stack))):
        torch.testing.assert_close(logits_of(theirs), ours, atol=1e-4, rtol=0)
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["r"] == (8 if new else 2)


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_dropout": 0.2, "additional_target": "embed_tokens"},
        {"finetuning_type": "freeze", "freeze_trainable_layers": -1, "freeze_extra_modules": "norm"},
    ],
    ids=["lora", "freeze"],
)
def test_resuming_on_nodes_with_their_own_disks_in_another_layout(chat_job, tmp_path, keys):
    job, nodes = chat_job | keys | {"lr_scheduler_type": "constant"}, [tmp_path / "a", tmp_path / "b"]
    run_job(output_dir=tmp_path / "whole", **job)
    run_on_nodes(nodes, (1, 2, 2), output_dir="out", save_total_limit=1, save_steps=1, **job | {"max_steps": 2})
    assert [path.name for node in nodes for path in node.glob("out/checkpoint-*")] == ["checkpoint-2"] * 2
    assert "at step 2" in run_on_nodes(nodes, (2, 1, 1), output_dir="out", **job).output
    assert logged(nodes[0] / "out", "loss") == pytest.approx(logged(tmp_path / "whole", "loss"), abs=1e-5)
    torch.testing.assert_close(stored_tensors(nodes[0] / "out"), stored_tensors(tmp_path / "whole"), atol=2e-4, rtol=0)


def test_freeze_changes_only_its_modules_and_its_checkpoint_is_a_whole_model(chat_job, tmp_path):
    keys = {"finetuning_type": "freeze", "num_layer_trainable": 1, "name_module_trainable": "mlp", "weight_decay": 0.1}
    run_job((1, 2, 1), output_dir=tmp_path / "out", bf16=True, **chat_job | keys)
    before, after = stored_tensors(MODEL), stored_tensors(tmp_path / "out")
    changed = {name for name in before if not torch.equal(before[name].bfloat16(), after[name])}
    assert changed == {f"model.layers.3.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    command("convert", tmp_path / "out" / "checkpoint-4", tmp_path / "shards", "--tp", 2)
    command("merge", tmp_path / "shards", tmp_path / "merged", "--dtype", "bfloat16")
    torch.testing.assert_close(stored_tensors(tmp_path / "merged"), after, atol=0, rtol=0)


@pytest.fixture(scope="module")
def finished(chat_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDLINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        run_job(output_dir=folder, **chat_job)
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_rank": 4}, "trains other tensors"),
        ({"lora_alpha": 4}, "another LoRA scale"),
        ({"finetuning_type": "full"}, "holds an adapter"),
        ({"adapter_name_or_path": "{out}"}, "output_dir is also adapter_name_or_path"),
        ({"adapter_name_or_path": "{out}/checkpoint-4"}, "which this run could replace"),
        ({"model_name_or_path": "{out}/checkpoint-4", "output_dir": "{out}/new"}, "holds a LoRA adapter"),
        (
            {"adapter_name_or_path": DPO_ADAPTER, "create_new_adapter": True, "resume_from_checkpoint": True},
            "trained on other weights",
        ),
        (
            {"stage": "dpo", "dataset": "pairs_alpaca", "ref_model": MODEL, "ref_model_adapters": "{out}"},
            "output_dir is also ref_model_adapters",
        ),
        ({"adapter_name_or_path": REFERENCE / "adapters" / "sft-lora"}, "does not fit this model"),
        (
            {"lora_target": "q_proj,W_pack"},
            "`W_pack`, which it cannot take in this model. Use `all`, or some of: q_proj",
        ),
        ({"lora_target": "lm_head"}, "train through `additional_target`"),
        ({"additional_target": "tokens"}, "Use some of: embed_tokens"),
        ({"finetuning_type": "freeze", "freeze_trainable_modules": "attn"}, "input_layernorm, self_attn"),
        ({"finetuning_type": "freeze", "freeze_trainable_layers": 0}, "nothing would train"),
    ],
)
def test_jobs_that_are_refused_and_lose_nothing(chat_job, finished, changes, message):
    before = {name: content for name, content in files_in(finished).items() if not name.startswith(".shardline")}
    job = chat_job | {"output_dir": finished} | {key: str(value).format(out=finished) for key, value in changes.items()}
    outcome = run_job(check=False, **job)
    assert outcome.exit_codes == [1]
    assert message in outcome.output
    assert before.items() <= files_in(finished).items()


def test_the_checkpoint_of_an_adapter_is_exported_and_not_merged(finished, tmp_path):
    with pytest.raises(SystemExit, match="`shardline export` then merges"):
        command("merge", finished / "checkpoint-4", tmp_path / "merged")
    export(tmp_path / "merged", finished / "checkpoint-4", infer_dtype="auto")
    exact = stored_tensors(export(tmp_path / "exact", finished))
    torch.testing.assert_close(
        stored_tensors(tmp_path / "merged"), {name: value.bfloat16() for name, value in exact.items()}, atol=0, rtol=0
    )


def test_the_export_keeps_the_models_files_and_prompts_as_in_training(finished, tmp_path, capsys):
    model, adapter = shutil.copytree(MODEL, tmp_path / "model"), shutil.copytree(finished, tmp_path / "adapter")
    change_config(model, unheard_of=[1, "é"])
    (model / "modeling_mine.py").write_text("raise SystemExit('never run')")
    (model / "chat_template.jinja").write_text("the base model's")
    # As transformers 4 saved it.
    config = json.loads((adapter / "tokenizer_config.json").read_text())
    config["chat_template"] = (adapter / "chat_template.jinja").read_text()
    (adapter / "tokenizer_config.json").write_text(json.dumps(config))
    (adapter / "chat_template.jinja").unlink()

    for name, keys, as_trained in [
        ("adapter's", {}, True),
        ("same", {"template": "qwen", "default_system": "Hi."}, True),
        ("completed", {"template": "qwen"}, True),
        ("other", {"default_system": "Ho."}, False),
    ]:
        merged = export(tmp_path / name, adapter, model=model, **keys)
        prompt = AutoTokenizer.from_pretrained(merged).apply_chat_template(messages("Who?"), tokenize=False)
        assert ("system\nHi.<|im_end|>" in prompt) == ("another markup" not in capsys.readouterr().out) == as_trained
        assert json.loads((merged / "config.json").read_text()) == json.loads((model / "config.json").read_text())
        assert (merged / "modeling_mine.py").read_bytes() == (model / "modeling_mine.py").read_bytes()


def test_an_adapter_from_llama_factory_is_exported_with_its_end_token(tmp_path):
    model = REFERENCE / "models" / "llama"
    adapter = shutil.copytree(REFERENCE / "adapters" / "sft-lora", tmp_path / "adapter")
    AutoTokenizer.from_pretrained(model, eos_token="<|eot_id|>").save_pretrained(adapter)
    merged = export(tmp_path / "merged", adapter, model=model)
    stops = AutoTokenizer.from_pretrained(merged).convert_ids_to_tokens(
        GenerationConfig.from_pretrained(merged).eos_token_id
    )
    assert stops == ["<|eot_id|>", "<|end_of_text|>"]


def test_converting_the_frozen_weights_is_no_change_but_nodes_need_one_conversion(chat_job, finished, tmp_path):
    command("convert", MODEL, tmp_path / "a" / "shards", "--tp", 2)
    command("convert", tmp_path / "a" / "shards", tmp_path / "b" / "shards", "--pp", 2)
    job = chat_job | {"model_name_or_path": "shards", "output_dir": "out", "max_steps": 5}
    job["resume_from_checkpoint"] = finished / "checkpoint-4"
    assert "at step 4" in run_job(cwd=tmp_path / "b", **job).output
    assert (
        "manifest of the shards" in run_on_nodes([tmp_path / "a", tmp_path / "b"], (1, 2, 1), check=False, **job).output
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "`use_dora` is set"),
        ({"alpha_pattern": {"q_proj": 1}}, "`alpha_pattern` is set"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "OFT"}, "`peft_type` is 'OFT'"),
        ({"r": 4}, "at rank 4"),
        (None, "lora_B.weight is absent there"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(finished, tmp_path, config, message):
    adapter = shutil.copytree(finished, tmp_path / "adapter")
    file, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    file.write_text(json.dumps(json.loads(file.read_text()) | (config or {})))
    if config is None:
        save_file(dict(sorted(stored_tensors(adapter).items())[:-1]), weights)
    with pytest.raises(SystemExit, match=message):
        export(tmp_path / "merged", adapter)
    assert not (tmp_path / "merged").exists()


def test_a_head_that_never_learned_to_stop_gets_a_warning_with_the_fix(chat_job, tmp_path):
    model, weights = shutil.copytree(MODEL, tmp_path / "model"), stored_tensors(MODEL)
    stop = AutoTokenizer.from_pretrained(MODEL).convert_tokens_to_ids("<|im_end|>")
    weights["model.embed_tokens.weight"][stop] = 1.001 * weights["model.embed_tokens.weight"][-1]
    save_file(weights, model / "model.safetensors")
    job, fix = chat_job | {"max_steps": 1}, "embed_tokens,lm_head"
    assert "learn to stop" not in run_job(output_dir=tmp_path / "a", **job).output
    job["model_name_or_path"] = model
    assert f"learn to stop. Set `additional_target: {fix}`" in run_job(output_dir=tmp_path / "b", **job).output
    assert "learn to stop" not in run_job(output_dir=tmp_path / "c", additional_target=fix, **job).output
