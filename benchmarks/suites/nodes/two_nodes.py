"""Times one node against two over a slow link, for Shardline and for DeepSpeed ZeRO-3, and checks the targets.

python benchmarks two_nodes [METRICS.json] [--experts]

It needs root, iproute2, two idle cores and `pip install -e . deepspeed peft`. A node is one core.
Unless a rate is given, the link is set so that ZeRO-3 is five times slower on two nodes.

It takes 40 minutes, and `python benchmarks plot METRICS.json docs/two-nodes.png` then draws the README's picture.

The model has 8 layers of width 512, and the planner chooses its layout. A run times 2 steps after 1 warm-up step.
Shardline's times are medians of five alternating runs, and ZeRO-3's come from one run. ZeRO-3 uses micro-batches of
1,024 tokens, Shardline's CPU maximum, and caches scaled to the model. The ceiling adds the speeds of two unconnected
processes that run at once. `tc` throttles the link, and bytes are interface counters in the busier direction. Smaller
steps gain less, because transfers at a step's ends are not hidden.

With `--experts` each MLP becomes 32 experts, four a token, and all weights train. The link stays the one that the
dense model sets, so ZeRO-3's slowdown is reported and is no target.
"""

import argparse
import json
import statistics
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from shardline.planner.spec.choices import MOST_CPU_TOKENS

from harness.jobs.node_job import SMALL_LLAMA, Job
from harness.node_runs import (
    Run,
    median_seconds,
    most_bytes,
    note_progress,
    plans,
    report_checks,
    time_cells,
    time_peer,
    time_shardline,
    time_shardline_apart,
)
from harness.nodes import Nodes, make_nodes

TARGET_SPEED_UP = 1.7
ZERO3_SLOWDOWN = 5
LOSS_TOLERANCE = 1e-4
METHODS = {"LoRA": True, "full": False}

# 35M parameters
LLAMA = SMALL_LLAMA | {"num_hidden_layers": 8, "hidden_size": 512, "intermediate_size": 2048}
# 148M parameters
WITH_EXPERTS = LLAMA | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "head_dim": LLAMA["hidden_size"] // LLAMA["num_attention_heads"],
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 352,
    "norm_topk_prob": True,
}

# DeepSpeed's defaults would keep all of so small a model on every rank. Its caches get about a seventh of the
# model, as the defaults give them of a 7B one. Adapters and norms stay whole, which saves many small gathers.
ZERO3_CACHES = {
    "stage3_max_live_parameters": 5_000_000,
    "stage3_max_reuse_distance": 5_000_000,
    "stage3_prefetch_bucket_size": 2_000_000,
    "reduce_bucket_size": 2_500_000,
}
ZERO3_WHOLE = {"stage3_param_persistence_threshold": 20_000}
EXPERTS_OVER_LLAMA = 4  # in parameters, and so in the caches


@dataclass
class Results:
    """Of one method."""

    zero3_one: Run
    zero3_two: Run
    one: list[Run] = field(default_factory=list)
    two: list[Run] = field(default_factory=list)
    apart: list[Run] = field(default_factory=list)

    def speed(self, runs: list[Run]) -> float:
        return median_seconds(self.one) / median_seconds(runs)

    @property
    def zero3_speed(self) -> float:
        return self.zero3_one.seconds / self.zero3_two.seconds

    @property
    def loss_difference(self) -> float:
        return loss_difference(self.one, self.two)

    def rows(self) -> dict[str, tuple[list[Run], float]]:
        """Each row's runs, and its speed over the same trainer's one node."""
        return {
            "Shardline, one node": (self.one, 1),
            "Shardline, two nodes": (self.two, self.speed(self.two)),
            "Two unconnected processes": (self.apart, self.speed(self.apart)),
            "ZeRO-3, one node": ([self.zero3_one], 1),
            "ZeRO-3, two nodes": ([self.zero3_two], self.zero3_speed),
        }

    def figures(self) -> dict[str, Any]:
        return {
            "shardline": self.speed(self.two),
            "zero3": self.zero3_speed,
            "ceiling": self.speed(self.apart),
            "loss_difference": self.loss_difference,
            "runs": {
                name: [
                    {"step_seconds": run.step_seconds, "sent_bytes": run.sent_bytes, "plan": run.plan} for run in runs
                ]
                for name, (runs, _) in self.rows().items()
            },
        }


def loss_difference(one: list[Run], two: list[Run]) -> float:
    """The largest, over all steps of all rounds."""
    steps = (pair for runs in zip(one, two, strict=True) for pair in zip(*(run.log for run in runs), strict=True))
    return float(max(abs(first["loss"] - second["loss"]) for first, second in steps))


def for_zero3(job: Job, timed_steps: int) -> Job:
    """It gathers the model for each micro-batch, so it gets the largest that Shardline would take."""
    rows = max(1, min(MOST_CPU_TOKENS // job.row_tokens, job.rows_per_step // 2))
    scale = EXPERTS_OVER_LLAMA if job.experts else 1
    settings = {name: scale * size for name, size in ZERO3_CACHES.items()} | ZERO3_WHOLE
    return replace(job, timed_steps=timed_steps, peer_micro_batch_rows=rows, zero3_settings=settings)


def time_zero3(nodes: Nodes, count: int, method: str, job: Job) -> Run:
    return note_progress(f"{method}, ZeRO-3 on {count}", time_peer(nodes, count, for_zero3(job, 2), "zero3"))


def rate_that_slows_zero3(nodes: Nodes, job: Job, one_node: Run | None) -> float:
    """At this rate its bytes alone take that many steps of one node. LoRA sends the least, so it sets the rate."""
    one_node = one_node or time_zero3(nodes, 1, "LoRA", job)
    counted = time_peer(nodes, 2, for_zero3(job, 1), "zero3")
    return most_bytes([counted]) / (ZERO3_SLOWDOWN * one_node.seconds)


def time_ceiling(nodes: Nodes, job: Job) -> Run:
    """The time of one step at the two processes' speeds added up: all that two busy cores of this machine give."""
    runs = time_shardline_apart(nodes, 2, job)
    steps = zip(*(run.step_seconds for run in runs), strict=True)
    return replace(runs[0], step_seconds=[statistics.harmonic_mean(seconds) / len(runs) for seconds in steps])


def measure(nodes: Nodes, jobs: dict[str, Job], dense_lora: Job, rate: float | None, rounds: int) -> dict[str, Results]:
    alone = {method: time_zero3(nodes, 1, method, job) for method, job in jobs.items()}
    nodes.set_rate(rate or rate_that_slows_zero3(nodes, dense_lora, alone.get("LoRA")))
    results = {method: Results(alone[method], time_zero3(nodes, 2, method, job)) for method, job in jobs.items()}
    for number in range(1, rounds + 1):
        for method, job in jobs.items():
            name, result = f"Round {number}, {method}", results[method]
            result.one.append(note_progress(f"{name}, one node", time_shardline(nodes, 1, job)))
            result.two.append(note_progress(f"{name}, two nodes", time_shardline(nodes, 2, job)))
            result.apart.append(note_progress(f"{name}, unconnected", time_ceiling(nodes, job)))
    return results


def print_table(results: dict[str, Results]) -> None:
    print(
        "| | | s a step | fastest to slowest | speed over one node | MB a step | plan |\n|---|---|---|---|---|---|---|"
    )
    for method, result in results.items():
        for name, (runs, speed) in result.rows().items():
            cells = f"{time_cells(runs)} | {speed:.2f} | {most_bytes(runs) / 1e6:,.1f} | {plans(runs)}"
            print(f"| {method} | {name} | {cells} |")


def check_targets(results: dict[str, Results]) -> bool:
    checks: dict[str, bool] = {}
    for method, result in results.items():
        slowdown, speed, difference = 1 / result.zero3_speed, result.speed(result.two), result.loss_difference
        zero3 = f"{method}: ZeRO-3 is {slowdown:.1f} times slower"
        if method in METHODS:
            checks[f"{zero3}, target {ZERO3_SLOWDOWN}"] = slowdown >= ZERO3_SLOWDOWN
        else:
            print(f"\n{zero3}")
        checks |= {
            f"{method}: two nodes are {speed:.2f} times as fast, target {TARGET_SPEED_UP}": speed >= TARGET_SPEED_UP,
            f"{method}: losses differ by {difference:.1e}, limit {LOSS_TOLERANCE:.0e}": difference <= LOSS_TOLERANCE,
        }
    return report_checks(checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", nargs="?", type=Path, help="where to write them as JSON, for plot.py")
    parser.add_argument("--experts", action="store_true", help="train the model with experts, on the same link")
    parser.add_argument("--rate", type=float, help="of the link, in MB/s")
    parser.add_argument("--rounds", type=int, default=5, help="Shardline's runs of each kind")
    parser.add_argument("--steps", type=int, default=2, help="timed in each of those, after one that warms up")
    parser.add_argument("--rows", type=int, default=64, help="a step")
    parser.add_argument("--row-tokens", type=int, default=128)
    options = parser.parse_args()
    dense = {
        method: Job(LLAMA, lora, options.rows, options.row_tokens, options.steps) for method, lora in METHODS.items()
    }
    full = replace(dense["full"], config=WITH_EXPERTS if options.experts else LLAMA)
    jobs = {"experts": full} if options.experts else dense
    with make_nodes(2) as nodes:
        results = measure(nodes, jobs, dense["LoRA"], options.rate and options.rate * 1e6, options.rounds)
    assert nodes.rate is not None
    print(f"torch {torch.__version__}, one core a node, a link of {nodes.rate / 1e6:.3g} MB/s; {full}")
    print(
        f"Shardline: the median of {options.rounds} runs. ZeRO-3: one run. Bytes are those of the busier direction.\n"
    )
    print_table(results)
    if options.figures:
        methods = {method: result.figures() for method, result in results.items()}
        options.figures.write_text(json.dumps({"rate": nodes.rate, "job": str(full), "methods": methods}))
    return 0 if check_targets(results) else 1


if __name__ == "__main__":
    sys.exit(main())
