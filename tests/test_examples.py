"""The jobs in examples/ run on a tiny model of their family, and fit the hardware that they name."""

import shutil

import pytest
from safetensors.torch import save_file
from transformers import AutoTokenizer

from shardline.cli.arguments import read_job
from shardline.cli.main import main
from shardline.planner.plan import Cluster
from shardline.training.display import Display
from shardline.training.inputs import open_model
from shardline.training.job_plan import plan_job
from shardline.training.keys import read_settings

from support.baichuan import stored_tensors
from support.jobs import GOLDEN, PUBLISHED, REFERENCE, ROOT, change_config, command, logged
from support.ranks import run_ranks

EXAMPLES, QWEN, LLAMA = ROOT / "examples", REFERENCE / "models" / "qwen2", REFERENCE / "models" / "llama"


def settings_of(name, *arguments):
    settings, notices = read_settings(read_job([str(EXAMPLES / f"{name}.yaml"), "dataset=d", *arguments]))
    assert not notices
    return settings


def golden_with_tokenizer(folder, name, source):
    """Its own vocabulary is too small for any tokenizer here, so rows repeat."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<reserved_106>", "<reserved_107>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    shutil.copy(GOLDEN / name / "config.json", folder)
    change_config(folder, vocab_size=640)
    tensors = stored_tensors(GOLDEN / name)
    for key in tensors:
        if key.split(".")[-2] in ("wte", "embed_tokens", "lm_head"):
            tensors[key] = tensors[key].repeat(3, 1)[:640].clone()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "model", "dataset"),
    [
        ("qwen2_72b_lora_dpo", QWEN, "pairs_alpaca.jsonl"),
        ("baichuan2_13b_lora", ("baichuan2-13b", LLAMA), "alpaca.json"),
        ("qwen_14b_lora", ("qwen1", QWEN), "alpaca.json"),
        ("llama_65b_full", LLAMA, "text.jsonl"),
        ("llama_7b_full", LLAMA, "text.jsonl"),
    ],
)
def test_in_miniature(tmp_path, monkeypatch, name, model, dataset):
    monkeypatch.chdir(tmp_path)
    model = golden_with_tokenizer(tmp_path / "model", *model) if isinstance(model, tuple) else model
    settings = settings_of(name)
    tp, pp = min(2, settings.tensor_model_parallel_size), min(2, settings.pipeline_model_parallel_size)
    changes = f"""model_name_or_path={model} dataset={REFERENCE / "data" / dataset} max_samples=12 cutoff_len=192
        tensor_model_parallel_size={tp} pipeline_model_parallel_size={pp} use_cpu=true max_steps=4 logging_steps=1
        learning_rate=1e-3 disable_shuffling=true global_batch_size=64"""
    changes += " model_family=baichuan2" * ("baichuan" in name)
    run_ranks(tp * pp, main, ["train", str(EXAMPLES / f"{name}.yaml"), *changes.split()], cwd=tmp_path)
    losses = logged(settings.output_dir, "loss")
    assert losses[-1] < losses[0]
    if name == "qwen_14b_lora":
        command("export", EXAMPLES / "qwen_14b_export.yaml", f"model_name_or_path={model}")
        before, after = stored_tensors(model), stored_tensors(tmp_path / "out" / "qwen-14b-merged")
        changed = {key.split(".")[-2] for key in before if not before[key].bfloat16().equal(after[key])}
        assert changed == {"c_attn", "c_proj", "w1", "w2"}


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the publishers' configs")
@pytest.mark.parametrize(
    ("name", "config", "nodes", "gpus", "gib", "layout"),
    [
        ("qwen2_72b_lora_dpo", "Qwen2-72B", 2, 8, 39, (8, 1, 2)),
        ("baichuan2_13b_lora", "Baichuan2-13B-Chat", 2, 2, 79, (1, 1, 4)),
        ("qwen_14b_lora", "Qwen-14B-Chat", 2, 1, 22, (1, 2, 1)),
        ("llama_65b_full", "Llama-65B", 4, 8, 79, (8, 4, 1)),
        ("llama_7b_full", "Llama-7B", 1, 8, 23, (1, 8, 1)),
    ],
)
def test_the_plan_accepts_their_hardware(name, config, nodes, gpus, gib, layout):
    settings = settings_of(name, f"model_name_or_path={PUBLISHED / 'configs' / config}")
    cluster = Cluster(tuple(rank // gpus for rank in range(nodes * gpus)), gib * 2**30)
    plan = plan_job(settings, cluster, open_model(settings, None, 0, Display(False)), settings.global_batch_size, None)
    print(plan)
    assert (plan.layout.tp, plan.layout.pp, plan.layout.dp) == layout
