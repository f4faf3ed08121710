"""The jobs in examples/ run on a tiny model of their family, and fit the hardware that they name."""

import json

import pytest

from shardline.cli.arguments import read_job
from shardline.cli.main import main
from shardline.planner.cost.routes import routes_of
from shardline.planner.spec.plan import Plan
from shardline.training.job_keys import read_settings

from support.baichuan import stored_tensors
from support.families import golden_with_tokenizer
from support.jobs import PUBLISHED, REFERENCE, ROOT, command, logged
from support.published import save_published
from support.ranks import run_ranks

pytestmark = pytest.mark.slow

EXAMPLES, QWEN, LLAMA = ROOT / "examples", REFERENCE / "models" / "qwen2", REFERENCE / "models" / "llama"


def settings_of(name, *arguments):
    settings, notices = read_settings(read_job([str(EXAMPLES / f"{name}.yaml"), "dataset=d", *arguments]))
    assert not notices
    return settings


@pytest.mark.parametrize(
    ("name", "model", "dataset", "tp", "pp"),
    [
        ("qwen2_72b_lora_dpo", QWEN, "pairs_alpaca.jsonl", 2, 1),
        ("baichuan2_13b_lora", ("baichuan2-13b", LLAMA), "alpaca.json", 1, 1),
        ("qwen_14b_lora", ("qwen1", QWEN), "alpaca.json", 1, 2),
        ("llama_65b_full", LLAMA, "text.jsonl", 2, 2),
        ("llama_7b_full", LLAMA, "text.jsonl", 1, 2),
        ("qwen2_72b_full_offload", QWEN, "alpaca.json", 1, 2),
        ("qwen2_5_72b_32k", QWEN, "alpaca.json", 2, 1),
        ("qwen3_5_27b_full", "qwen3_5", "alpaca.json", 2, 2),
        ("qwen3_30b_a3b_lora", "qwen3_moe", "alpaca.json", 1, 2),
        ("qwen3_5_35b_a3b_full", "qwen3_5_moe", "alpaca.json", 2, 1),
        ("qwen3_235b_a22b_lora", "qwen3_moe", "alpaca.json", 2, 1),
    ],
)
def test_in_miniature(tmp_path, monkeypatch, name, model, dataset, tp, pp):
    monkeypatch.chdir(tmp_path)
    model = golden_with_tokenizer(tmp_path / "model", *model) if isinstance(model, tuple) else model
    model = save_published(tmp_path / "model", model) if isinstance(model, str) else model
    settings = settings_of(name)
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


def test_the_video_job_in_miniature(tmp_path, vision_model, vision_data):
    changes = [f"model_name_or_path={vision_model('qwen2_vl')}", f"dataset={vision_data}", "use_cpu=true"]
    changes += ["max_steps=4", "learning_rate=1e-3", "pipeline_model_parallel_size=2"]
    run_ranks(2, main, ["train", str(EXAMPLES / "qwen2_vl_7b_video.yaml"), *changes], cwd=tmp_path)
    losses = logged(tmp_path / settings_of("qwen2_vl_7b_video").output_dir, "loss")
    assert losses[-1] < losses[0]


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the publishers' configs")
@pytest.mark.parametrize(
    ("name", "config", "nodes", "gpus", "hardware", "crossing"),
    [
        ("qwen2_72b_lora_dpo", "Qwen2-72B", 2, 8, "--gpu A100-40G --link 3GB/s", [["DP"], ["PP"]]),
        ("baichuan2_13b_lora", "Baichuan2-13B-Chat", 2, 2, "--gpu A800-80G --link 750MB/s --gpu-link 2GB/s", [["DP"]]),
        ("qwen_14b_lora", "Qwen-14B-Chat", 2, 1, "--gpu A10 --link 150MB/s", [["PP"]]),
        ("llama_65b_full", "Llama-65B", 4, 8, "--gpu A100-80G --link 300MB/s", [["PP"]]),
        ("llama_7b_full", "Llama-7B", 1, 8, "--gpu RTX3090", [[]]),
        ("qwen2_72b_full_offload", "Qwen2-72B", 2, 8, "--gpu A100-40G --link 3GB/s --host-memory 1TB", [["PP"]]),
        ("qwen2_5_72b_32k", "Qwen2.5-72B", 4, 8, "--gpu A100-80G --link 3GB/s", [["PP"]]),
        ("qwen2_vl_7b_video", "Qwen2-VL-7B", 2, 8, "--gpu A100-80G --link 25Gbit/s cutoff_len=8192", [["DP"], ["PP"]]),
        ("qwen3_5_27b_full", "../new_configs/Qwen3.5-27B", 2, 8, "--gpu A100-40G --link 3GB/s", [["PP"]]),
        ("qwen3_30b_a3b_lora", "../new_configs/Qwen3-30B-A3B", 2, 2, "--gpu RTX4090 --link 1Gbit/s", [["PP"]]),
        ("qwen3_5_35b_a3b_full", "../new_configs/Qwen3.5-35B-A3B", 2, 8, "--gpu A100-80G --link 10Gbit/s", [["PP"]]),
        ("qwen3_235b_a22b_lora", "../new_configs/Qwen3-235B-A22B", 2, 8, "--gpu H100 --link 25Gbit/s", [["PP"]]),
    ],
)
def test_the_planner_fits_them_to_their_hardware(capsys, name, config, nodes, gpus, hardware, crossing):
    cluster = ["--nodes", nodes, "--gpus-per-node", gpus, *hardware.split()]
    model = f"model_name_or_path={PUBLISHED / 'configs' / config}"
    command("plan", EXAMPLES / f"{name}.yaml", model, *cluster, "--json")
    result = json.loads(capsys.readouterr().out)
    best = next(entry for entry in result["layouts"] if entry["nodes"] == nodes)
    plan = Plan.from_json(best["plan"])
    assert best["tp"] * best["cp"] * best["pp"] * best["dp"] == nodes * gpus
    assert routes_of(plan.layout, plan.node_of_rank).crossing in crossing
    if name == "qwen2_5_72b_32k":  # rows so long would hide ZeRO-3's transfers, so neither is clearly faster
        assert best["link_bytes"] < result["zero3"]["link_bytes"]
    else:
        assert best["step_seconds"] < result["zero3"]["step_seconds"]
