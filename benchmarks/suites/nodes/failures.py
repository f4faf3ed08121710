"""Times how long a fault takes to end every process of two nodes, with default timeouts.

python benchmarks failures     needs root, iproute2 and `pip install -e .`

A small Llama trains at TP 2 x PP 2 with `ddp_timeout: 180000000`, under `shardline train` and under torchrun's static
and c10d rendezvous. After step 5 the last rank gets SIGKILL or SIGSTOP, or the link is cut. Each time is one run.
"""

import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.commands import ROOT
from harness.jobs.node_job import SMALL_LLAMA, Job
from harness.node_runs import report_checks, write_job
from harness.nodes import Nodes, make_nodes

JOB = Job(SMALL_LLAMA | {"num_hidden_layers": 4}, lora=False, rows_per_step=4, row_tokens=64, timed_steps=9)
KEYS = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2, "ddp_timeout": 180_000_000}
SCRIPT = str(ROOT / "scripts" / "train.py")
TORCHRUN = "torchrun --nnodes 2 --nproc-per-node 2"
WITHOUT_HOST_NAMES = "--local-addr $OWN_ADDR --rdzv-conf is_host=$((1 - NODE_RANK))"
LAUNCHERS = {
    "`shardline train`": "shardline train",
    "torchrun, static": f'{TORCHRUN} --node-rank $NODE_RANK --master-addr $MASTER_ADDR "$0"',
    "torchrun, c10d": f'{TORCHRUN} --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR {WITHOUT_HOST_NAMES} "$0"',
}


class Fault(NamedTuple):
    cause: Callable[[Nodes], None]
    report: str  # that each node must print
    target_seconds: int


def last_rank(nodes: Nodes) -> psutil.Process:
    processes = (psutil.Process(pid) for pid in nodes.pids(1))
    return next(each for each in processes if each.environ().get("RANK") == "3" and "watch" not in str(each.cmdline()))


FAULTS = {
    "Killed rank": Fault(
        lambda nodes: last_rank(nodes).kill(), r"rank 3 \(node 1.*: Its process (was killed|ended)", 15
    ),
    "Stopped rank": Fault(lambda nodes: last_rank(nodes).suspend(), r"rank 3 \(node 1.*has been stopped", 90),
    "Cut link": Fault(lambda nodes: nodes.cut_link(1), r"No heartbeat .* between node \d .* and node \d is down", 90),
}


def seconds_to_end(launcher: str, fault: Fault) -> tuple[float, bool]:
    """Until no process is left on either node, and whether both named the culprit."""
    began: list[float] = []

    def on_line(node: int, line: str) -> None:
        if node == 1 and line.startswith("Step 5/"):
            fault.cause(nodes)
            began.append(time.monotonic())

    with tempfile.TemporaryDirectory() as name, make_nodes(2) as nodes:
        idle = [nodes.pids(node) for node in range(2)]
        keys = write_job(JOB, Path(name)) | KEYS | {"max_steps": 10**5, "output_dir": f"{name}/out"}
        command = ["sh", "-c", f'exec {launcher} "$@"', SCRIPT, *(f"{key}={value}" for key, value in keys.items())]
        commands = [["env", f"OWN_ADDR={nodes.address(node)}", *command] for node in range(2)]
        variables = {"SHARDLINE_CACHE": f"{name}/cache", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        outputs = nodes.run(commands, variables, ranks_per_node=2, on_line=on_line, check=False)
        if not began:
            raise SystemExit("\n".join(["The job did not start.", *outputs]))
        deadline = began[0] + 2 * fault.target_seconds
        while [nodes.pids(node) for node in range(2)] != idle and time.monotonic() < deadline:
            time.sleep(0.05)
        return time.monotonic() - began[0], all(re.search(fault.report, output) for output in outputs)


def main() -> int:
    print(f"| Launcher | {' | '.join(FAULTS)} |\n|---|{'---|' * len(FAULTS)}")
    checks = {}
    for name, launcher in LAUNCHERS.items():
        cells = []
        for kind, fault in FAULTS.items():
            seconds, named = seconds_to_end(launcher, fault)
            cells.append(f"{seconds:.1f} s")
            checks[f"{name}, {kind.lower()}: within {fault.target_seconds} s"] = seconds <= fault.target_seconds
            checks[f"{name}, {kind.lower()}: named on both nodes"] = named
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return 0 if report_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
