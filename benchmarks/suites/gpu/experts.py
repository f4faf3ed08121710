"""Times Qwen3-30B-A3B's shape beside transformers, Megatron-Core with Transformer Engine, and Unsloth.

python benchmarks experts [full] [lora] [--peers NAME...]

It needs `pip install -e . megatron-core transformer-engine unsloth`, as far as those peers are wanted.

full    4 layers and 16 rows of 4,096 tokens a step: as planned, with a skewed router, and in micro-batches of one row
lora    16 layers and 16 rows of 1,024 tokens a step: rank 8 on attention, with and without the routed experts

Tokens and weights are random, and no balance is forced. To skew the router further, its n-th row is divided by the
root of n. The imbalance is the busiest expert's tokens over the mean. Rates are medians of the steps after the first
two. Under LoRA, Shardline gives the experts' fused gate and up twice the rank, as PEFT does, and Unsloth does not.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardline.models.architecture import Architecture
from shardline.parallel.shards import Piece

from harness.gpu_runs import Training, describe_gpu, drawn_on_the_gpu, in_a_process, run_peer, train, write_job
from harness.jobs import job
from harness.jobs.moe_job import CONFIG, LORA_CONFIG, LORA_RANK, LORA_ROW_TOKENS, row_flops
from harness.node_runs import report_checks
from harness.step_profile import profile_training
from suites.gpu.deltanet import EQUAL_STEPS, FULL, at_least

TARGET_FLOPS = 330e12
TARGET_OVER_PEERS = 2
PEERS = ("transformers", "megatron", "unsloth")
HEADER = "| | Tokens/s | Slowest to fastest step | Peak GiB | TFLOP/s | Imbalance |\n|---|---|---|---|---|---|"


def report(name: str, length: int, seconds: Sequence[float], peak_bytes: float, imbalance: str = "") -> float:
    """Prints a row of the table, and gives the tokens a second."""
    rates = [job.STEP_ROWS * length / own for own in seconds[job.WARM_UP_STEPS : job.STEPS]]
    rate, spread = statistics.median(rates), f"{min(rates):,.0f} to {max(rates):,.0f}"
    flops = f"{teraflops(rate):.0f}" if length == job.ROW_TOKENS else ""
    print(f"| {name} | {rate:,.0f} | {spread} | {peak_bytes / 2**30:.1f} | {flops} | {imbalance} |", flush=True)
    return rate


def teraflops(rate: float) -> float:
    return rate * row_flops(CONFIG, job.ROW_TOKENS) / job.ROW_TOKENS / 1e12


def time_shardline(name: str, config: Mapping[str, Any], length: int, skewed: bool = False, **keys: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        arguments = write_job(Path(folder), config, [[length] * job.STEP_ROWS] * job.STEPS, **keys)
        training: Training = in_a_process(train, Path(folder), arguments, _skewed if skewed else drawn_on_the_gpu)
        steps = json.loads(Path(folder, "out", "trainer_state.json").read_text())["log_history"][job.WARM_UP_STEPS : -1]
    imbalance = f"{statistics.median(step['expert_imbalance'] for step in steps):.1f}"
    rows = training.plan["micro_batch_tokens"] // length
    return report(f"Shardline{name}, {rows} rows", length, training.seconds, training.peak_bytes, imbalance)


def _skewed(architecture: Architecture, seed: int, piece: Piece) -> torch.Tensor:
    values = drawn_on_the_gpu(architecture, seed, piece)
    if piece.name.endswith("mlp.gate.weight"):
        values *= torch.arange(1, len(values) + 1, device=values.device).rsqrt()[:, None]
    return values


def best_of(peer: str, length: int) -> float:
    return max(report(name, length, *figures) for name, *figures in run_peer("moe_peer", peer))


def full(peers: Collection[str]) -> dict[str, bool]:
    print(profile_training(CONFIG, EQUAL_STEPS[:4], **FULL)[1], HEADER, sep="\n\n")
    ours = time_shardline("", CONFIG, job.ROW_TOKENS, False, **FULL)
    time_shardline(" with a skewed router", CONFIG, job.ROW_TOKENS, True, **FULL)
    time_shardline("", CONFIG, job.ROW_TOKENS, False, micro_batch_tokens=job.ROW_TOKENS, **FULL)
    checks = at_least("TFLOP/s", teraflops(ours), TARGET_FLOPS / 1e12)
    for peer in (peer for peer in peers if peer != "unsloth"):
        checks |= at_least(f"times the best of {peer}", ours / best_of(peer, job.ROW_TOKENS), TARGET_OVER_PEERS)
    return checks


def lora(peers: Collection[str]) -> dict[str, bool]:
    print(HEADER)
    checks: dict[str, bool] = {}
    for peer, target in {"unsloth": "all,experts", "unsloth_attention": "all"}.items():
        ours = time_shardline(f" on {target}", LORA_CONFIG, LORA_ROW_TOKENS, lora_rank=LORA_RANK, lora_target=target)
        if "unsloth" in peers:
            checks |= at_least(f"times Unsloth on {target}", ours / best_of(peer, LORA_ROW_TOKENS), 1)
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {"full": full, "lora": lora}
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"`{unknown.pop()}` is not one of {', '.join(parts)}")
    print(describe_gpu())
    checks = {text: met for name in options.parts or parts for text, met in parts[name](options.peers).items()}
    return 0 if report_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
