"""A table of contenders on one GPU, in which one that fails costs only its own row and checks."""

import argparse
import statistics
import subprocess
import sys
import traceback
from collections.abc import Collection, Mapping
from typing import Any

from harness.gpu_runs import run_peer
from harness.jobs import job
from harness.step_profile import profile_training


def parser_of_parts(description: str | None, parts: Collection[str]) -> argparse.ArgumentParser:
    """Without a part, all of them run."""

    def part(name: str) -> str:
        if name not in parts:
            raise argparse.ArgumentTypeError(f"`{name}` is not one of {', '.join(parts)}")
        return name

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", type=part, default=list(parts), metavar="PART")
    return parser


class Contest:
    """All train `config` on steps of equal rows. `row_flops` adds a column of TFLOP/s."""

    def __init__(self, config: Mapping[str, Any], length: int, row_flops: int | None = None) -> None:
        self._config, self._length, self._row_flops = config, length, row_flops
        self._best: dict[str, float] = {}  # tokens a second, by the name without its micro-batch
        self._rows: list[str] = []
        self._checks: dict[str, bool] = {}

    def time_shardline(self, name: str, **keys: object) -> None:
        """One more step is profiled."""
        steps = [[self._length] * job.STEP_ROWS] * (job.BRIEF_STEPS + 1)
        try:
            training, profile = profile_training(self._config, steps, **keys)
        except (Exception, SystemExit):
            traceback.print_exc()
            self._checks[f"{name} runs; see the standard error"] = False
            return
        print(f"\n{name}\n{profile}\n", flush=True)
        rows = training.plan["micro_batch_tokens"] // self._length
        self._add(f"{name}, {rows} rows", training.seconds[:-1], training.peak_bytes)

    def time_peer(self, script: str, *arguments: object) -> None:
        try:
            timings = run_peer(script, *arguments)
        except subprocess.CalledProcessError:
            self._checks[f"{script} runs; see the standard error"] = False
            return
        for timing in timings:
            self._add(*timing)

    def compare(self, name: str, rivals: Collection[str], target: float | None = None) -> None:
        """With the fastest of the rivals, at its best micro-batch. Nothing is said unless both have been timed."""
        timed = [rival for rival in rivals if rival in self._best]
        if name not in self._best or not timed:
            return
        rival = max(timed, key=self._best.__getitem__)
        ratio = self._best[name] / self._best[rival]
        if target is None:
            print(f"{name} is {ratio:.3f} times {rival}")
        else:
            self._checks[f"{name} is {ratio:.3f} times {rival}, target {target}"] = ratio >= target

    def expect(self, names: Collection[str]) -> None:
        """A ratio to the best peer means less if one of these is missing."""
        self._checks |= {f"{name} has a result": False for name in names if name not in self._best}

    def print_table(self) -> None:
        columns = ["Tokens/s", "Slowest to fastest step", "Peak GiB", *(["TFLOP/s"] if self._row_flops else [])]
        print(f"\n| | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|", *self._rows, "", sep="\n")

    @property
    def checks(self) -> Mapping[str, bool]:
        return self._checks

    def _add(self, setting: str, seconds: list[float], peak_bytes: int) -> None:
        rates = [job.STEP_ROWS * self._length / own for own in seconds[job.WARM_UP_STEPS :]]
        rate, name = statistics.median(rates), setting.rpartition(", ")[0]
        self._best[name] = max(rate, self._best.get(name, 0))
        cells = [setting, f"{rate:,.0f}", f"{min(rates):,.0f} to {max(rates):,.0f}", f"{peak_bytes / 2**30:.1f}"]
        cells += [f"{rate / self._length * self._row_flops / 1e12:.0f}"] if self._row_flops else []
        self._rows.append(f"| {' | '.join(cells)} |")
        print(self._rows[-1], file=sys.stderr, flush=True)  # in case the run is cut short
