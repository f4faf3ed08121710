"""Runs `shardline train` and its peers as on a GPU of 24 GB, and watches their memory."""

import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from shardline.planner.cost.estimate import Estimate
from shardline.planner.report.wording import describe_plan
from shardline.planner.spec.plan import Plan
from shardline.training.startup import start

from harness.gpu_runs import in_a_process, train

CAP_BYTES = 24 * 10**9
WARM_UP_STEPS = 2
HEADER = (
    "| | Seconds a step | Fastest to slowest | Tokens/s | Peak GB of tensors | With cache and context |\n"
    + "|---" * 6
    + "|"
)


class Figures(NamedTuple):
    seconds: list[float]
    losses: list[float]
    tensor_bytes: int
    card_bytes: int  # all that is in use on the GPU at the end: torch gives none of its cache back
    host_bytes: int

    @property
    def step_seconds(self) -> float:
        return float(np.mean(self.seconds[WARM_UP_STEPS:]))

    def row(self, name: str, tokens: int) -> str:
        timed = self.seconds[WARM_UP_STEPS:]
        speed = f"{self.step_seconds:.2f} | {min(timed):.2f} to {max(timed):.2f} | {tokens / self.step_seconds:,.0f}"
        return f"| {name} | {speed} | {self.tensor_bytes / 1e9:.1f} | {self.card_bytes / 1e9:.1f} |"

    def cap_check(self) -> dict[str, bool]:
        return {f"{self.card_bytes / 1e9:.1f} GB of the card are in use, cap 24": self.card_bytes <= CAP_BYTES}


class HostWatch(threading.Thread):
    """The most anonymous and pinned memory that this process has had. Linux counts what is pinned as shared."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._most = 0
        self.start()

    def run(self) -> None:
        while True:
            self._most = max(self._most, _unbacked_bytes(Path("/proc/self/status").read_text()))
            time.sleep(0.02)

    def figures(self, seconds: list[float], losses: list[float]) -> Figures:
        free, total = torch.cuda.mem_get_info()
        return Figures(seconds, losses, torch.cuda.max_memory_allocated(), total - free, self._most)


def cap_the_gpu() -> None:
    torch.cuda.set_per_process_memory_fraction(CAP_BYTES / torch.cuda.get_device_properties(0).total_memory)


def idle_host_bytes() -> int:
    program = "import torch; torch.zeros(1, device='cuda'); print(open('/proc/self/status').read())"
    return _unbacked_bytes(subprocess.check_output([sys.executable, "-c", program], text=True))


def train_capped(folder: Path, arguments: Sequence[str], capped: bool = True) -> tuple[Figures, Plan, str]:
    """With the plan, and a line on it and its predictions."""
    return in_a_process(_train, folder, arguments, capped)


def _train(folder: Path, arguments: Sequence[str], capped: bool) -> tuple[Figures, Plan, str]:
    watch, estimates, choose_plan = HostWatch(), [], start.choose_plan  # type: ignore[attr-defined]

    def choose_and_predict(settings: Any, dtype: Any, world: Any, workload: Any, resumed: Any) -> Any:
        plan, lines = choose_plan(settings, dtype, world, workload, resumed)
        estimates.append(Estimate.of(workload, world.cluster, plan))
        return plan, lines

    start.choose_plan = choose_and_predict  # type: ignore[attr-defined]
    if capped:
        cap_the_gpu()
    seconds = train(folder, [*arguments, "overwrite_output_dir=true"]).seconds
    steps = json.loads((folder / "out" / "trainer_state.json").read_text())["log_history"][:-1]
    (estimate,) = estimates
    predicted = f"Predicted: {estimate.step_seconds:.2f} s a step, {estimate.peak_bytes[0] / 1e9:.1f} GB of tensors"
    figures = watch.figures(seconds, [step["loss"] for step in steps])
    return figures, estimate.plan, f"{describe_plan(estimate.plan)}\n{predicted}"


def _unbacked_bytes(status: str) -> int:
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+) kB", status)))
