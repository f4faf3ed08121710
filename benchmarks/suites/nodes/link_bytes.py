"""Holds the planner's bytes between nodes against the interfaces' counters, in runs of `shardline train`.

python benchmarks link_bytes     needs root, iproute2 and `pip install -e .`

The runs have TP, CP, PP or DP across the nodes, LoRA, int8, a tied embedding, and rows in segments.
"""

import sys
from dataclasses import replace
from typing import NamedTuple

from shardline.models.architecture import read_architecture
from shardline.models.module_names import lora_modules
from shardline.models.tuning import FULL, Lora, Tuning
from shardline.planner.cost.estimate import Estimate
from shardline.planner.spec.hardware import TYPICAL_CPU, nominal_cluster
from shardline.planner.spec.plan import Plan
from shardline.planner.spec.workload import TokenCounts, Workload

from harness.jobs.node_job import LORA_RANK, SMALL_LLAMA, Job
from harness.node_runs import Run, most_bytes, report_checks, time_shardline
from harness.nodes import make_nodes

TARGET_ERROR = 0.05
RATE = 100e6
TIMED_STEPS = 10  # as the gather of new weights goes on past the end of a step
CONFIG = SMALL_LLAMA | {"num_hidden_layers": 4}


class Case(NamedTuple):
    nodes: int
    ranks_per_node: int
    tp: int
    pp: int
    lora: bool = False
    tied: bool = False
    compression: str = "none"
    cp: int = 1
    segments: bool = False
    key_value_heads: int = CONFIG["num_key_value_heads"]
    recomputed: int = 0

    def __str__(self) -> str:
        notes = {"tied": self.tied, "int8": self.compression == "int8", "segments": self.segments}
        notes |= {"a shared KV head": self.key_value_heads < self.cp, "recomputed": self.recomputed > 0}
        return ", ".join(["LoRA" if self.lora else "full", *filter(notes.get, notes)])


CASES = [
    Case(2, 1, tp=1, pp=2, lora=True),
    Case(2, 1, tp=1, pp=2, compression="int8"),
    Case(2, 1, tp=1, pp=2, tied=True),
    Case(2, 1, tp=1, pp=1, lora=True),
    Case(2, 1, tp=2, pp=1),
    Case(2, 2, tp=1, pp=1),
    Case(2, 2, tp=2, pp=2),
    Case(4, 1, tp=1, pp=4),
    Case(4, 1, tp=1, pp=2),
    Case(2, 1, tp=1, pp=2, segments=True),
    Case(2, 1, tp=1, pp=1, cp=2, lora=True),
    Case(2, 1, tp=1, pp=1, cp=2, recomputed=2),
    Case(4, 1, tp=1, pp=1, cp=4, lora=True, key_value_heads=2),
    Case(2, 2, tp=2, pp=1, cp=2, lora=True, segments=True),
    Case(2, 2, tp=1, pp=2, cp=2),
]


def estimate_of(case: Case, job: Job, run: Run) -> Estimate:
    architecture, plan = read_architecture(job.config, "the model"), Plan.from_json(run.state["plan"])
    lora = Tuning(frozenset(), Lora(frozenset(lora_modules(architecture, ("all",))), LORA_RANK, scale=2))
    rows = [TokenCounts.of_sequences(job.row_tokens)] * job.rows_per_step
    workload = Workload(architecture, rows, job.row_tokens, 4, lora if job.lora else FULL)
    cluster = nominal_cluster(plan.node_of_rank, [TYPICAL_CPU] * len(plan.node_of_rank))
    return Estimate.of(replace(workload, compressed=case.compression == "int8"), cluster, plan)


def main() -> int:
    print("| Nodes x ranks | Layout | Between nodes | Job | Counted MB | Logged | Predicted | Error |")
    print("|---|---|---|---|---|---|---|---|")
    errors = []
    for case in CASES:
        config = CONFIG | {"tie_word_embeddings": case.tied, "num_key_value_heads": case.key_value_heads}
        job = Job(config, case.lora, 16, 128, TIMED_STEPS, ranks_per_node=case.ranks_per_node, shares_cores=True)
        keys = {
            "tensor_model_parallel_size": case.tp,
            "pipeline_model_parallel_size": case.pp,
            "pipeline_compression": case.compression,
            "context_parallel_size": case.cp,
            "recompute_layers": case.recomputed,
            **({"token_pipelining": True, "micro_batch_tokens": 64} if case.segments else {}),
        }
        with make_nodes(case.nodes, RATE) as nodes:
            run = time_shardline(nodes, case.nodes, job, keys)
        estimate, counted = estimate_of(case, job, run), most_bytes([run])
        errors.append(estimate.sent_bytes / counted - 1)
        where = f"{case.nodes} x {case.ranks_per_node} | {estimate.plan.layout}"
        sizes = " | ".join(f"{size / 1e6:.3f}" for size in (counted, run.log[-1]["sent_bytes"], estimate.sent_bytes))
        crossing = ", ".join(estimate.candidate.routes.crossing)
        print(f"| {where} | {crossing} | {case} | {sizes} | {errors[-1]:+.1%} |", flush=True)
    spread = f"errors from {min(errors):+.1%} to {max(errors):+.1%}, target {TARGET_ERROR:.0%}"
    return 0 if report_checks({spread: max(map(abs, errors)) <= TARGET_ERROR}) else 1


if __name__ == "__main__":
    sys.exit(main())
