"""Times full training beside its peers on one GPU, checks the targets, and shows where a step's time goes.

python benchmarks one_gpu [PEER]...     needs `pip install -e . megatron-core deepspeed`, and NVIDIA's apex

Without an argument, it also times Megatron-Core without apex, compiled FSDP2 and ZeRO-3.

All train on random tokens, with fp32 master weights, clipping and AdamW. Figures are medians of 6 steps after 2 warm-up
steps, and memory is torch's peak allocation. One large bf16 matmul is timed before and after the steps. Shardline's
times come from its log, so they include reading data and reporting. Megatron-Core's batches are already on the GPU.
Shardline plans 4 rows a micro-batch, and Megatron-Core takes 2, as it runs out of memory at 4. Both prefer cuDNN
attention and use expandable segments. Megatron-Core runs its local layers, fused SwiGLU and loss, and apex's
`FusedAdam` and fused weight gradients.

torch's profiler records one extra step. Its matmuls run at about 700 TFLOP/s, an H100's rate at its power limit. SwiGLU
is a separate kernel, because fusing it into a Triton matmul is no faster.
"""

import statistics
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

from baselines.peers import PEERS
from harness import job
from harness.gpu_runs import describe_gpu, in_a_process, run_peer
from harness.node_runs import report_checks
from harness.step_profile import profile_training

TARGET_SHARE = 0.88  # of the rate of one large matmul
TARGET_OVER_MEGATRON = 1.2
STEP_FLOPS = job.STEP_ROWS * job.row_flops(job.CONFIG, job.ROW_TOKENS)


class Figures(NamedTuple):
    seconds: Sequence[float]
    peak_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds[job.WARM_UP_STEPS :])

    def __str__(self) -> str:
        timed, tokens = self.seconds[job.WARM_UP_STEPS :], job.STEP_TOKENS
        rates = f"{tokens / self.median:,.0f} | {tokens / max(timed):,.0f} to {tokens / min(timed):,.0f}"
        return f"{rates} | {STEP_FLOPS / self.median / 1e12:.0f} | {self.peak_bytes / 2**30:.1f}"


def sustained_flops() -> float:
    """Of the MLP's first matmul in bf16, once the card has met its power limit."""
    from triton.testing import do_bench

    tokens, weights = (torch.randn(rows, 4096, device="cuda").bfloat16() for rows in (4096, 28672))
    milliseconds: float = do_bench(lambda: tokens @ weights.T, warmup=1500, rep=2000, return_mode="median")
    return 2 * len(tokens) * weights.numel() / milliseconds * 1000


def main(peers: list[str]) -> int:
    if unknown := set(peers) - set(PEERS):
        raise SystemExit(f"Unknown: {', '.join(unknown)}. The peers are {', '.join(PEERS)}.")
    print(f"{describe_gpu()}, median of {job.TIMED_STEPS} steps")
    before = in_a_process(sustained_flops)
    steps = [[job.ROW_TOKENS] * job.STEP_ROWS] * (job.STEPS + 1)  # the last one is profiled
    keys = {"stage": "pt", "finetuning_type": "full", "learning_rate": job.LEARNING_RATE}
    training, profile = profile_training(job.CONFIG, steps, **keys)
    after = in_a_process(sustained_flops)
    ours = Figures(training.seconds[:-1], training.peak_bytes)
    print(f"{profile}\n\nA sustained matmul: {before / 1e12:.0f} TFLOP/s before, and {after / 1e12:.0f} after\n")
    print("| | Rows a micro-batch | Tokens/s | Slowest to fastest step | TFLOP/s | Peak GiB |\n" + "|---" * 6 + "|")
    print(f"| shardline | {training.plan['micro_batch_tokens'] // job.ROW_TOKENS} | {ours} |", flush=True)

    share = STEP_FLOPS / ours.median / statistics.mean([before, after])
    checks = {f"{share:.1%} of the sustained rate, target {TARGET_SHARE:.0%}": share >= TARGET_SHARE}
    for name in peers:
        try:
            results = {rows: values and Figures(*values) for rows, values in run_peer("peers", name).items()}
        except subprocess.CalledProcessError:
            checks[f"{name} runs; see the standard error"] = False
            continue
        for rows, figures in results.items():
            print(f"| {name} | {rows} | {figures or 'out of memory'} |", flush=True)
        if name.startswith("megatron"):
            ratio = min(figures.median for figures in results.values() if figures) / ours.median
            checks[f"{ratio:.3f} times {name}, target {TARGET_OVER_MEGATRON}"] = ratio >= TARGET_OVER_MEGATRON
    return 0 if report_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(PEERS)))
