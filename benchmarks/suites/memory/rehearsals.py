"""Rehearses the example jobs' plans at full size, and checks their predicted memory and the choice of layout.

python benchmarks rehearsals [JOB]...     needs a GPU with 80 GB, 64 GB of host memory and `pip install -e .`

Where the planner's layout is not the one worked out by hand, both are rehearsed, and the planner's must be faster.
"""

import argparse
import sys
from typing import Any

from shardline.parallel.mesh import Layout
from shardline.planner.spec.plan import Plan

from harness.jobs.example_jobs import JOBS, plan_example
from harness.node_runs import report_checks

TARGET_MEMORY_ERROR = 0.10
HEADER = (
    "| Job | Plan | Rank | Peak GiB | Predicted | Host GiB | Predicted "
    f"| Compute s | Predicted | Links and waiting, predicted |\n{'|---' * 10}|"
)


def rehearse(name: str, *arguments: str) -> tuple[Layout, float, float]:
    return print_rehearsals(name, plan_example(name, "--rehearse", *arguments))


def print_rehearsals(name: str, result: dict[str, Any]) -> tuple[Layout, float, float]:
    """Gives the layout, the slowest rank's compute plus link time, and the worst error in memory."""
    nodes = max(entry["nodes"] for entry in result["layouts"])
    best = next(entry for entry in result["layouts"] if entry["nodes"] == nodes)
    plan, ranks = Plan.from_json(best["plan"]), result["rehearsals"]
    about = f"{plan.layout}" + f", segments of up to {plan.micro_batch_tokens:,}" * plan.token_pipelining
    for rank in ranks:
        memory = f"{rank['peak_gpu_bytes'] / 2**30:.1f} | {rank['predicted_peak_gpu_bytes'] / 2**30:.1f}"
        memory += f" | {rank['host_bytes'] / 2**30:.1f} | {rank['predicted_host_bytes'] / 2**30:.1f}"
        times = (f"{rank[f'{kind}_seconds']:.2f}" for kind in ("compute", "predicted_compute", "predicted_link"))
        print(f"| {name} | {about} | {rank['rank']} | {memory} | {' | '.join(times)} |", flush=True)
    seconds = max(rank["compute_seconds"] + rank["predicted_link_seconds"] for rank in ranks)
    return plan.layout, seconds, max(map(memory_error, ranks))


def memory_error(rank: dict[str, Any]) -> float:
    return float(abs(rank["predicted_peak_gpu_bytes"] / rank["peak_gpu_bytes"] - 1))


def written(layout: tuple[int, ...]) -> str:
    return " x ".join(map(str, layout))


def check(name: str) -> dict[str, bool]:
    by_hand = JOBS[name].by_hand
    layout, seconds, error = rehearse(name)
    checks = {f"{name}: {layout}, as by hand": True}
    if (layout.tp, layout.pp, layout.dp) != by_hand:
        keys = (f"tensor_model_parallel_size={by_hand[0]}", f"pipeline_model_parallel_size={by_hand[1]}")
        _, rival, rival_error = rehearse(name, *keys)
        error = max(error, rival_error)
        comparison = f"{layout} takes {seconds:.1f} s, and {written(by_hand)}, by hand, {rival:.1f} s"
        checks = {f"{name}: {comparison}": seconds < rival}
    memory = f"{name}: memory within {error:.1%}, target {TARGET_MEMORY_ERROR:.0%}"
    return checks | {memory: error <= TARGET_MEMORY_ERROR}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"default: all of {', '.join(JOBS)}")
    names = parser.parse_args().jobs or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"`{unknown.pop()}` is not one of {', '.join(JOBS)}")
    print(HEADER)
    return 0 if report_checks({text: met for name in names for text, met in check(name).items()}) else 1


if __name__ == "__main__":
    sys.exit(main())
