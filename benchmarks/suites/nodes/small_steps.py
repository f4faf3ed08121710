"""Times one node against two where a step has one long row, or a few short ones, and checks the targets.

python benchmarks small_steps     needs root, iproute2, two idle cores and `pip install -e .`

The model, the nodes and the ceiling are those of two_nodes.py, and the planner chooses the whole plan. Times are
medians of alternating runs, each of which has a step to warm up.
"""

import argparse
import sys
from typing import NamedTuple

import torch

from harness.jobs.node_job import Job
from harness.node_runs import Run, median_seconds, note_progress, plans, report_checks, time_cells, time_shardline
from harness.nodes import make_nodes
from suites.nodes.two_nodes import LLAMA, LOSS_TOLERANCE, METHODS, loss_difference, time_ceiling


class Case(NamedTuple):
    rows: int
    row_tokens: int
    rate: float
    target: float

    def __str__(self) -> str:
        return f"{self.rows} x {self.row_tokens:,} tokens, {self.rate / 1e6:g} MB/s"


CASES = [Case(1, 2048, 17e6, 1.6), Case(16, 128, 6.7e6, 1.7)]


def measure(case: Case, method: str, rounds: int, steps: int) -> dict[str, bool]:
    job, name = Job(LLAMA, METHODS[method], case.rows, case.row_tokens, steps), f"{case}, {method}"
    one, two, apart = list[Run](), list[Run](), list[Run]()
    with make_nodes(2, case.rate) as nodes:
        for _ in range(rounds):
            one.append(note_progress(f"{name}, one node", time_shardline(nodes, 1, job)))
            two.append(note_progress(f"{name}, two nodes", time_shardline(nodes, 2, job)))
        apart.append(note_progress(f"{name}, unconnected", time_ceiling(nodes, job)))
    speed, ceiling = (median_seconds(one) / median_seconds(runs) for runs in (two, apart))
    print(
        f"| {name} | {time_cells(one)} | {time_cells(two)} | {speed:.2f} | {ceiling:.2f} | {plans(two)} |", flush=True
    )
    difference = loss_difference(one, two)
    return {
        f"{name}: two nodes are {speed:.2f} times as fast, target {case.target}": speed >= case.target,
        f"{name}: losses differ by {difference:.1e}, limit {LOSS_TOLERANCE:.0e}": difference <= LOSS_TOLERANCE,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each kind")
    parser.add_argument("--steps", type=int, default=4, help="timed in each")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, one core a node\n")
    print(f"| A step | One node, s | Spread | Two nodes, s | Spread | Speed | Ceiling | Plan |\n{'|---' * 8}|")
    checks: dict[str, bool] = {}
    for case in CASES:
        for method in METHODS:
            checks |= measure(case, method, options.rounds, options.steps)
    return 0 if report_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
