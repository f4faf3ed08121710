"""Times Qwen3.5's shape beside transformers with fla, and beside Unsloth.

python benchmarks deltanet [full] [lora] [rule] [start]     needs `pip install -e . fla-core causal-conv1d unsloth`

full    8 layers and 16 rows of 4,096 tokens a step, and then as many tokens in rows of 256 to 4,096
lora    32 layers, rank 8 on every linear module, and 16 rows of 1,024 tokens a step
rule    the delta rule alone, forward and backward, beside fla's autotuned kernels, without the host's time
start   from the command to the end of the first step of `full`, with empty caches

Tokens and weights are random. Rates are medians of the steps after the first two.
"""

import functools
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from shardline.models.layers.delta_rule import HeadSizes, Inputs, by_kernels

from harness.gpu_runs import describe_gpu, in_a_process, run_peer, time_training, write_job
from harness.jobs import job
from harness.jobs.hybrid_job import CONFIG, LORA_CONFIG, LORA_RANK, LORA_ROW_TOKENS, row_flops
from harness.node_runs import report_checks
from harness.step_profile import kernel_milliseconds, profile_training
from suites.gpu.first_step import first_step

TARGET_FLOPS = 450e12
TARGET_OVER_TRANSFORMERS = 1.25
TARGET_OF_MIXED_ROWS = 0.9
TARGET_OVER_UNSLOTH = 1.1
TARGET_COLD_SECONDS = 60
FULL = {"stage": "pt", "finetuning_type": "full", "learning_rate": job.LEARNING_RATE}
EQUAL_STEPS = [[job.ROW_TOKENS] * job.STEP_ROWS] * job.STEPS
HEADER = "| | Tokens/s | Slowest to fastest step | Peak GiB |\n|---|---|---|---|"
RULE_SIZES, RULE_ROWS = HeadSizes(16, 32, 128, 128), ([1024] * 8, [4096] * 2, [8192])


def report(name: str, steps: Sequence[Sequence[int]], seconds: Sequence[float], peak_bytes: float) -> float:
    """Prints a row of the table, and gives the tokens a second."""
    rates = [sum(step) / own for step, own in zip(steps, seconds, strict=False)][job.WARM_UP_STEPS :]
    spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
    print(f"| {name} | {statistics.median(rates):,.0f} | {spread} | {peak_bytes / 2**30:.1f} |", flush=True)
    return statistics.median(rates)


def at_least(name: str, value: float, target: float) -> dict[str, bool]:
    return {f"{name}: {value:.3f}, target {target}": value >= target}


def over_peer(peer: str, steps: Sequence[Sequence[int]], ours: float, target: float) -> dict[str, bool]:
    best = max(report(name, steps, *figures) for name, *figures in run_peer("hybrid_peer", peer))
    return at_least(f"times the best of {peer}", ours / best, target)


def full() -> dict[str, bool]:
    training, profile = profile_training(CONFIG, [*EQUAL_STEPS, EQUAL_STEPS[0]], **FULL)
    print(f"{profile}\n\n{HEADER}")
    rows = training.plan["micro_batch_tokens"] // job.ROW_TOKENS
    ours = report(f"Shardline, {rows} rows", EQUAL_STEPS, training.seconds, training.peak_bytes)
    steps = np.random.default_rng(0).integers(256, job.ROW_TOKENS, (job.STEPS, 30), endpoint=True).tolist()
    seconds, peak_bytes, _ = time_training(CONFIG, steps, **FULL)
    mixed = report("Shardline, mixed lengths", steps, seconds, peak_bytes)
    flops = ours * row_flops(CONFIG, job.ROW_TOKENS) / job.ROW_TOKENS
    checks = at_least("TFLOP/s", flops / 1e12, TARGET_FLOPS / 1e12)
    checks |= at_least("mixed lengths over equal ones", mixed / ours, TARGET_OF_MIXED_ROWS)
    return checks | over_peer("transformers", EQUAL_STEPS, ours, TARGET_OVER_TRANSFORMERS)


def lora() -> dict[str, bool]:
    steps = [[LORA_ROW_TOKENS] * job.STEP_ROWS] * job.STEPS
    seconds, peak_bytes, plan = time_training(LORA_CONFIG, steps, lora_rank=LORA_RANK, lora_target="all")
    print(HEADER)
    ours = report(f"Shardline, {plan['micro_batch_tokens'] // LORA_ROW_TOKENS} rows", steps, seconds, peak_bytes)
    return over_peer("unsloth", steps, ours, TARGET_OVER_UNSLOTH)


def rule_milliseconds(sizes: HeadSizes, lengths: Sequence[int]) -> list[float]:
    """Ours and fla's. Both get normed keys and queries, shared among value heads, and the controls as they come."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    drawn, tokens = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda"), sum(lengths)
    query, key = (F.normalize(drawn(tokens, sizes.key_heads, sizes.key_size), dim=2) for _ in range(2))
    value, output_grad = drawn(2, tokens, sizes.heads, sizes.value_size)
    mixed = torch.cat([each.flatten(1) for each in (query, key, value)], 1)
    inputs = Inputs(mixed, drawn(tokens, 2, sizes.heads), drawn(sizes.heads), drawn(sizes.heads))
    ours = by_kernels(sizes, lengths, mixed.device)
    by_row = [
        each.unflatten(0, (len(lengths), -1)).clone() for each in (query, key, value, *inputs.controls.unbind(1)[::-1])
    ]
    leaves = [each.requires_grad_() for each in (*by_row, inputs.log_rates.float(), inputs.step_bias.float())]
    options = {"A_log": leaves[5], "dt_bias": leaves[6], "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}

    def theirs() -> None:
        output = chunk_gated_delta_rule(*leaves[:5], **options)[0]
        torch.autograd.grad(output, leaves, output_grad.view_as(output))

    return [kernel_milliseconds(run) for run in (lambda: ours(inputs)[2](output_grad, None), theirs)]


def _all_rule_milliseconds() -> list[list[float]]:
    return [rule_milliseconds(RULE_SIZES, lengths) for lengths in RULE_ROWS]


def rule() -> dict[str, bool]:
    print("| 16 key heads, 32 value heads | Shardline, ms | fla, ms |\n|---|---|---|")
    checks: dict[str, bool] = {}
    for lengths, (ours, theirs) in zip(RULE_ROWS, in_a_process(_all_rule_milliseconds), strict=True):
        name = f"{len(lengths)} x {lengths[0]:,} tokens"
        print(f"| {name} | {ours:.2f} | {theirs:.2f} |", flush=True)
        checks |= at_least(f"times fla on {name}", theirs / ours, 1)
    return checks


def start() -> dict[str, bool]:
    with tempfile.TemporaryDirectory() as name:
        seconds, _ = first_step(Path(name), write_job(Path(name), CONFIG, EQUAL_STEPS, **FULL), Path(name, "out"))
    return {f"{seconds:.1f} s to the first step's end, target {TARGET_COLD_SECONDS}": seconds <= TARGET_COLD_SECONDS}


PARTS: dict[str, Callable[[], dict[str, bool]]] = {"full": full, "lora": lora, "rule": rule, "start": start}


def main(names: Sequence[str]) -> int:
    print(describe_gpu())
    return 0 if report_checks({text: met for name in names for text, met in PARTS[name]().items()}) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(PARTS)) if set(sys.argv[1:]) <= set(PARTS) else __doc__)
