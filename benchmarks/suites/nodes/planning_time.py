"""Times `shardline plan` for 32 GPUs and for 1,024, with the job's batch and with one that grows with the GPUs.

python benchmarks planning_time     needs `pip install -e .`

Planning uses one core, so the times are CPU time. The search alone is the command less the start of Python and torch.
"""

import contextlib
import io
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import shardline.cli.plan  # noqa: F401  so that the search's time has no imports
from shardline.cli.arguments import read_job
from shardline.cli.main import main as shardline_main

from harness.commands import ROOT
from harness.jobs.example_jobs import JOBS
from harness.node_runs import report_checks

TARGET_RATIO = 2
EXAMPLES = ("qwen2_5_72b_32k", "qwen3_235b_a22b_lora", "qwen3_5_35b_a3b_full")
FEW_NODES, MANY_NODES = 4, 128  # of 8 GPUs
REPEATS = 3  # the fastest counts


class Seconds(NamedTuple):
    command: float
    search: float


def command_seconds(arguments: list[str]) -> float:
    before = os.times()
    subprocess.run([sys.executable, "-m", "shardline", *arguments], stdout=subprocess.DEVNULL, check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def search_seconds(arguments: list[str]) -> float:
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        shardline_main(arguments)
    return time.process_time() - start


def measure(name: str, nodes: int, batch_factor: int) -> Seconds:
    path = str(ROOT / "examples" / f"{name}.yaml")
    batch = batch_factor * int(str(read_job([path])["global_batch_size"]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(JOBS[name].config))
        arguments = ["plan", path, *JOBS[name].arguments.split(), "--nodes", str(nodes)]
        arguments += [f"model_name_or_path={folder}", f"global_batch_size={batch}"]
        command = min(command_seconds(arguments) for _ in range(REPEATS))
        # A new process each time, as the planner has caches.
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            return Seconds(command, min(pool.apply(search_seconds, [arguments]) for _ in range(REPEATS)))


def main() -> int:
    print("| Example | Batch | 32 GPUs | 1,024 GPUs | Ratio | The search alone |")
    print("|---|---|---|---|---|---|")
    ratios = []
    for name in EXAMPLES:
        few = measure(name, FEW_NODES, 1)
        for batch, factor in (("the job's", 1), ("grown", MANY_NODES // FEW_NODES)):
            many = measure(name, MANY_NODES, factor)
            ratios.append(many.command / few.command)
            cells = f"{few.command:.1f} s | {many.command:.1f} s | {ratios[-1]:.2f}"
            print(f"| {name} | {batch} | {cells} | {few.search:.1f} s and {many.search:.1f} s |", flush=True)
    check = f"1,024 GPUs take up to {max(ratios):.2f} times as long as 32, target under {TARGET_RATIO}"
    return 0 if report_checks({check: max(ratios) < TARGET_RATIO}) else 1


if __name__ == "__main__":
    sys.exit(main())
