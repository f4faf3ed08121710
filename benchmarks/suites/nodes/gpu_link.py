"""Trains over a slow link on two nodes that share one GPU, and checks the targets.

python benchmarks gpu_link [zero3 | qwen-14b]     needs root, iproute2, `pip install deepspeed peft` and 80 GB

zero3: LoRA on Qwen2.5-1.5B's shape, beside DeepSpeed ZeRO-3.
qwen-14b: LoRA on Qwen-14B's shape, with each rank held to an A10's memory.
The nodes take turns on the GPU, so this shows what the link costs, and not how training scales.

Times are medians of 8 steps after 3 warm-up steps, and ZeRO-3's of 2 after 1. Bytes are interface counters in the
busier direction.
"""

import argparse
import sys
from dataclasses import replace
from typing import Any

import torch

from harness.jobs.node_job import Job
from harness.node_runs import Run, environment_for, most_bytes, report_checks, time_cells, time_peer, time_shardline
from harness.nodes import Nodes, make_nodes

TARGET_SPEED_OVER_ZERO3 = 40
TARGET_BYTES_UNDER_ZERO3 = 100
TARGET_14B_BYTES = 50e6
A10_BYTES = (23_028 - 500) * 2**20  # less the CUDA context, which the allocator's cap does not count

QWEN_1_5B: dict[str, Any] = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "num_hidden_layers": 28,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "rope_theta": 1000000.0,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}
QWEN_14B: dict[str, Any] = {
    "model_type": "qwen",
    "architectures": ["QWenLMHeadModel"],
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "intermediate_size": 27392,  # this family counts the gate and the up projection together
    "num_attention_heads": 40,
    "kv_channels": 128,
    "vocab_size": 152064,
    "no_bias": True,
    "rotary_emb_base": 10000,
    "rotary_pct": 1.0,
    "layer_norm_epsilon": 1e-6,
    "seq_length": 2048,
    "max_position_embeddings": 8192,
    "use_dynamic_ntk": True,
    "use_logn_attn": True,
    "tie_word_embeddings": False,
}
HEADER = "| | s a step | fastest to slowest step | MB a step from each node | plan |\n|---|---|---|---|---|"


def print_row(name: str, run: Run) -> None:
    sent = " and ".join(f"{count / 1e6:,.1f}" for count in run.sent_bytes)
    print(f"| {name} | {time_cells([run])} | {sent} | {run.plan} |", flush=True)


def beside_zero3(nodes: Nodes, job: Job) -> bool:
    print(f"\nQwen2.5-1.5B's shape, LoRA: {job}\n\n{HEADER}", flush=True)
    ours = time_shardline(nodes, 2, job)
    print_row("Shardline", ours)
    theirs = time_peer(nodes, 2, replace(job, warm_up_steps=1, timed_steps=2), "zero3")  # the link sets its pace
    print_row(f"ZeRO-3, micro-batches of {job.peer_micro_batch_rows}", theirs)
    speed, fewer = theirs.seconds / ours.seconds, most_bytes([theirs]) / most_bytes([ours])
    checks = {
        f"{speed:.1f} times as fast as ZeRO-3, target {TARGET_SPEED_OVER_ZERO3}": speed >= TARGET_SPEED_OVER_ZERO3,
        f"{fewer:.0f} times fewer bytes, target {TARGET_BYTES_UNDER_ZERO3}": fewer >= TARGET_BYTES_UNDER_ZERO3,
    }
    return report_checks(checks)


def on_two_a10s(nodes: Nodes, job: Job) -> bool:
    print(f"\nQwen-14B's shape, LoRA, {A10_BYTES / 2**30:.1f} GiB a rank: {job}\n\n{HEADER}", flush=True)
    environment = environment_for(job)
    fraction = A10_BYTES / torch.cuda.get_device_properties(0).total_memory
    environment["PYTORCH_CUDA_ALLOC_CONF"] += f",per_process_memory_fraction:{fraction:.6f}"
    run = time_shardline(nodes, 2, job, environment=environment)
    print_row("Shardline", run)
    stages, sent, peak = run.state["plan"]["layout"]["pp"], most_bytes([run]), run.log[-1]["peak_gpu_bytes"]
    print(f"\nRank 0's peak: {peak / 2**30:.1f} GiB")
    skipped = sum("skipped_steps" in step for step in run.log[job.warm_up_steps :])
    checks = {
        f"it chose PP {stages}, target 2": stages == 2,
        f"{sent / 1e6:.1f} MB a step at most, target under {TARGET_14B_BYTES / 1e6:.0f}": sent < TARGET_14B_BYTES,
        f"{skipped} timed steps skipped by fp16's loss scaling, target 0": not skipped,
    }
    return report_checks(checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["zero3", "qwen-14b"], help="default: both")
    parser.add_argument("--rate", type=float, default=150, help="of the link, in MB/s")
    parser.add_argument("--zero3-rows", type=int, choices=[1, 2], default=1, help="in a micro-batch of ZeRO-3")
    parser.add_argument("--layers", type=int, help="cut the models, for a quick trial")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU with 80 GB.")
    cut = {"num_hidden_layers": options.layers} if options.layers else {}
    job = Job(QWEN_1_5B | cut, lora=True, rows_per_step=4, row_tokens=1024, timed_steps=8, warm_up_steps=3, on_gpu=True)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, two nodes at {options.rate:g} MB/s")
    met = []
    with make_nodes(2, options.rate * 1e6) as nodes:
        if options.part != "qwen-14b":
            met.append(beside_zero3(nodes, replace(job, dtype="bfloat16", peer_micro_batch_rows=options.zero3_rows)))
        if options.part != "zero3":
            met.append(on_two_a10s(nodes, replace(job, config=QWEN_14B | cut, dtype="float16")))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
