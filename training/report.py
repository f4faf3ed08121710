"""Keeps a run's figures, and writes trainer_log.jsonl and trainer_state.json."""

import json
import math
import statistics
import time
from collections import deque
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from ..planner.plan import Plan
from .engine import StepResult
from .learning_rate import count_of
from .settings import Settings

LOG_FILE = "trainer_log.jsonl"
STATE_FILE = "trainer_state.json"


@dataclass(frozen=True)
class StepRecord:
    result: StepResult
    learning_rate: float
    examples: int
    tokens: int
    flops: int
    seconds: float
    peak_gpu_bytes: int | None


class Report:
    """Every rank may keep one. Only the one given a `folder` writes."""

    def __init__(
        self, settings: Settings, plan: Plan, steps: int, steps_per_epoch: int, peak_flops: float, folder: Path | None
    ) -> None:
        self._settings, self._plan, self._folder = settings, plan, folder
        self._total_steps, self._steps_per_epoch, self._peak_flops = steps, steps_per_epoch, peak_flops
        self._interval = count_of(settings.logging_steps, steps)
        self._started = time.monotonic()
        self._step = self._examples = self._tokens = self._flops = 0
        self._losses: list[float] = []
        self._unlogged: list[StepRecord] = []
        self._recent: deque[StepRecord] = deque(maxlen=21)
        self._history: list[dict[str, Any]] = []
        if folder:
            (folder / LOG_FILE).write_bytes(b"")

    def add(self, record: StepRecord) -> bool:
        """Says whether the step was logged."""
        self._step += 1
        self._examples += record.examples
        self._tokens += record.tokens
        self._flops += record.flops
        self._losses.append(record.result.loss)
        self._unlogged.append(record)
        self._recent.append(record)
        due = self._step % self._interval == 0 or (self._step == 1 and self._settings.logging_first_step)
        if due:
            self._log()
        return due

    def status(self) -> str:
        """The latest step, in one line."""
        record = self._recent[-1]
        result = record.result
        return (
            f"{self._step}/{self._total_steps}  loss {result.loss:.4f}  grad norm {result.grad_norm:.3g}  "
            f"{record.tokens / record.seconds:,.0f} tokens/s  MFU {self._mfu([record]):.1%}  {self._time_left()} left"
            + ("" if result.finite else f"  SKIPPED: not finite at loss scale {result.loss_scale:g}")
        )

    def finish(self) -> None:
        runtime = time.monotonic() - self._started
        self._append_line({})
        results = {
            "total_flos": self._flops,
            "train_loss": _mean_loss(self._losses),
            "train_runtime": runtime,
            "train_samples_per_second": self._examples / runtime,
            "train_steps_per_second": self._step / runtime,
        }
        state = {
            "global_step": self._step,
            "max_steps": self._total_steps,
            "epoch": self._epoch,
            "num_train_epochs": math.ceil(self._total_steps / self._steps_per_epoch),
            "logging_steps": self._interval,
            "train_batch_size": self._settings.per_device_train_batch_size,
            "total_flos": self._flops,
            "num_input_tokens_seen": self._tokens,
            "best_metric": None,
            "best_model_checkpoint": None,
            "log_history": [*self._history, {"step": self._step, "epoch": self._epoch, **results}],
            "plan": asdict(self._plan),
        }
        if self._folder:
            (self._folder / STATE_FILE).write_text(json.dumps(state, indent=2) + "\n", encoding="utf-8")

    @property
    def _epoch(self) -> float:
        return self._step / self._steps_per_epoch

    def _log(self) -> None:
        records, self._unlogged = self._unlogged, []
        last, seconds = records[-1], sum(record.seconds for record in records)
        figures: dict[str, Any] = {
            "loss": _mean_loss([record.result.loss for record in records]),
            "grad_norm": last.result.grad_norm if math.isfinite(last.result.grad_norm) else None,
            "throughput": sum(record.tokens for record in records) / seconds,
            "mfu": self._mfu(records),
            "step_seconds": seconds / len(records),
        }
        if skipped := sum(not record.result.finite for record in records):
            figures["skipped_steps"] = skipped
        if self._settings.fp16:
            figures["loss_scale"] = last.result.loss_scale
        if last.peak_gpu_bytes is not None:
            figures["peak_gpu_bytes"] = last.peak_gpu_bytes
        self._history.append({"step": self._step, "epoch": self._epoch, "learning_rate": last.learning_rate, **figures})
        self._append_line({"lr": last.learning_rate, **figures})

    def _append_line(self, figures: dict[str, Any]) -> None:
        line = {
            "current_steps": self._step,
            "total_steps": self._total_steps,
            **figures,
            "epoch": self._epoch,
            "percentage": round(100 * self._step / self._total_steps, 2),
            "elapsed_time": _clock(time.monotonic() - self._started),
            "remaining_time": self._time_left(),
            "total_tokens": self._tokens,
        }
        if self._folder:
            with (self._folder / LOG_FILE).open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")

    def _mfu(self, records: list[StepRecord]) -> float:
        return sum(record.flops for record in records) / sum(record.seconds for record in records) / self._peak_flops

    def _time_left(self) -> str:
        """By the median, which a step that compiles does not move."""
        return _clock((self._total_steps - self._step) * statistics.median_low(step.seconds for step in self._recent))


def _mean_loss(losses: list[float]) -> float | None:
    """Of the finite ones. JSON has no NaN, so with none it is null."""
    finite = list(filter(math.isfinite, losses))
    return statistics.fmean(finite) if finite else None


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
