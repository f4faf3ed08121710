"""The jobs in examples/, each with its model's shape and the cluster that it was written for."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.commands import ROOT


def shape(model_type: str, layers: int, hidden: int, mlp: int, vocabulary: int, **others: object) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": hidden // 128,
        "vocab_size": vocabulary,
        **others,
    }


class ExampleJob(NamedTuple):
    config: dict[str, Any]
    arguments: str  # of `shardline plan`, after the job file
    by_hand: tuple[int, int, int]  # TP, PP and DP, as worked out from its memory and its link's bytes


QWEN_72B = shape("qwen2", 80, 8192, 29568, 152064, num_key_value_heads=8)
QWEN2_VL_7B = shape("qwen2_vl", 28, 3584, 18944, 152064, num_key_value_heads=4)  # the tower's sizes are the defaults
QWEN3_5_27B = shape("qwen3_5_text", 64, 5120, 17408, 248320, num_attention_heads=24, linear_num_value_heads=48)
_QWEN3_MOE = {"head_dim": 128, "num_key_value_heads": 4, "norm_topk_prob": True}  # 8 of 128 experts by default
QWEN3_30B = shape("qwen3_moe", 48, 2048, 6144, 151936, num_attention_heads=32, **_QWEN3_MOE)
QWEN3_235B = shape(
    "qwen3_moe", 94, 4096, 12288, 151936, num_attention_heads=64, moe_intermediate_size=1536, **_QWEN3_MOE
)
QWEN3_5_35B = shape("qwen3_5_moe_text", 40, 2048, 512, 248320)
JOBS = {
    "qwen2_72b_lora_dpo": ExampleJob(
        QWEN_72B, "--nodes 2 --gpus-per-node 8 --gpu A100-40G --link 3GB/s per_device_train_batch_size=1", (8, 1, 2)
    ),
    "baichuan2_13b_lora": ExampleJob(
        shape("baichuan", 40, 5120, 13696, 125696, model_max_length=4096),
        "--nodes 2 --gpus-per-node 2 --gpu A800-80G --link 750MB/s --gpu-link 2GB/s per_device_train_batch_size=2 "
        "cutoff_len=250",
        (1, 1, 4),
    ),
    "qwen_14b_lora": ExampleJob(
        shape("qwen", 40, 5120, 27392, 152064),
        "--nodes 2 --gpus-per-node 1 --gpu A10 --link 150MB/s per_device_train_batch_size=1",
        (1, 2, 1),
    ),
    "llama_65b_full": ExampleJob(
        shape("llama", 80, 8192, 22016, 32000),
        "--nodes 4 --gpus-per-node 8 --gpu A100-80G --link 300MB/s per_device_train_batch_size=12",
        (8, 4, 1),
    ),
    "llama_7b_full": ExampleJob(
        shape("llama", 32, 4096, 11008, 32000),
        "--gpus-per-node 8 --gpu RTX3090 per_device_train_batch_size=2",
        (1, 8, 1),
    ),
    "qwen2_72b_full_offload": ExampleJob(
        QWEN_72B,
        "--nodes 2 --gpus-per-node 8 --gpu A100-40G --link 3GB/s --host-memory 1TB per_device_train_batch_size=1",
        (8, 2, 1),
    ),
    "qwen2_5_72b_32k": ExampleJob(
        QWEN_72B, "--nodes 4 --gpus-per-node 8 --gpu A100-80G --link 3GB/s per_device_train_batch_size=1", (8, 4, 1)
    ),
    "qwen2_vl_7b_video": ExampleJob(
        QWEN2_VL_7B,
        "--nodes 2 --gpus-per-node 8 --gpu A100-80G --link 25Gbit/s per_device_train_batch_size=1",
        (2, 2, 4),
    ),
    "qwen3_5_27b_full": ExampleJob(
        QWEN3_5_27B,
        "--nodes 2 --gpus-per-node 8 --gpu A100-40G --link 3GB/s --host-memory 512GB per_device_train_batch_size=1",
        (4, 4, 1),
    ),
    "qwen3_30b_a3b_lora": ExampleJob(
        QWEN3_30B, "--nodes 2 --gpus-per-node 2 --gpu RTX4090 --link 1Gbit/s per_device_train_batch_size=1", (1, 4, 1)
    ),
    "qwen3_5_35b_a3b_full": ExampleJob(
        QWEN3_5_35B,
        "--nodes 2 --gpus-per-node 8 --gpu A100-80G --link 10Gbit/s per_device_train_batch_size=1",
        (2, 8, 1),
    ),
    "qwen3_235b_a22b_lora": ExampleJob(
        QWEN3_235B, "--nodes 2 --gpus-per-node 8 --gpu H100 --link 25Gbit/s per_device_train_batch_size=1", (4, 4, 1)
    ),
    "pretrain_72b": ExampleJob(
        QWEN_72B,
        "--nodes 4 --gpus-per-node 8 --gpu H100 --link 100Gbit/s per_device_train_batch_size=1 "
        "tensor_model_parallel_size=8 pipeline_model_parallel_size=4",
        (8, 4, 1),
    ),
}


def plan(config: dict[str, Any], arguments: Sequence[object]) -> dict[str, Any]:
    """What `shardline plan --json` prints."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "shardline", "plan", *map(str, arguments), f"model_name_or_path={folder}"]
        printed = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True).stdout
    result: dict[str, Any] = json.loads(printed)
    return result


def plan_example(name: str, *arguments: object) -> dict[str, Any]:
    return plan(JOBS[name].config, [ROOT / "examples" / f"{name}.yaml", *JOBS[name].arguments.split(), *arguments])
