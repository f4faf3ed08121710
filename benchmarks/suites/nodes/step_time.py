"""Holds the planner's step times against runs on 4 and 8 nodes, whose stages wait for a set time.

python benchmarks step_time     needs root, iproute2, two idle cores and `pip install -e .`

The engine, its transfers and the probe of the links are real. The model is so small that waiting takes nearly all of
a pass, so that two cores can stand for eight nodes.
"""

import json
import sys

from harness.commands import RUN
from harness.node_runs import report_checks
from harness.nodes import make_nodes
from harness.waiting_stage import IN_SEGMENTS

TARGET_ERROR = 0.10
TARGET_BUSY = 0.85  # with long rows in segments
RATE = 5e6
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def main() -> int:
    command = [*RUN, "waiting_stage"]
    print(f"Links of {RATE / 1e6:g} MB/s\n\n| Nodes | Layout | Case | Measured s | Predicted | Error | Busy |")
    print("|---|---|---|---|---|---|---|")
    checks = {}
    for count in (4, 8):
        with make_nodes(count, RATE) as nodes:
            results = json.loads(nodes.run([command] * count, ENVIRONMENT)[0].splitlines()[-1])
        errors = []
        for layout, case, measured, predicted, busy in results:
            errors.append(predicted / measured - 1)
            figures = f"{measured:.2f} | {predicted:.2f} | {errors[-1]:+.1%} | {busy:.0%}"
            print(f"| {count} | {layout} | {case} | {figures} |", flush=True)
            if case == IN_SEGMENTS:
                checks[f"{count} nodes, {case}: {busy:.1%} busy, target {TARGET_BUSY:.0%}"] = busy >= TARGET_BUSY
        spread = f"{count} nodes: errors from {min(errors):+.1%} to {max(errors):+.1%}, target {TARGET_ERROR:.0%}"
        checks[spread] = max(map(abs, errors)) <= TARGET_ERROR
    return 0 if report_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
