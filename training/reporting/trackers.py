"""Sends the log to tensorboard and wandb. Neither is worth a run: one that fails gets a warning and is dropped."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ...runtime.display import Display
from ..config.settings import OutputKeys
from .results import HistoryEntry


class Tracker(NamedTuple):
    log: Callable[[int, Mapping[str, float]], None]  # a step's values
    close: Callable[[], None]


def _tensorboard(settings: OutputKeys) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    folder = settings.logging_dir or settings.output_path / "runs" / f"{datetime.now():%b%d_%H-%M-%S}"
    writer = SummaryWriter(Path(folder).expanduser())

    def log(step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    return Tracker(log, writer.close)


def _wandb(settings: OutputKeys) -> Tracker:
    """It records all of the job's keys."""
    if os.environ.get("WANDB_DISABLED", "").lower() in ("1", "true", "yes", "on"):
        raise ValueError("WANDB_DISABLED is set")
    import wandb

    project, name = os.environ.get("WANDB_PROJECT", "shardline"), settings.run_name or settings.output_dir
    patience = wandb.Settings(login_timeout=60)  # all ranks wait while it asks for a key
    run = wandb.init(project=project, name=name, config=settings.model_dump(mode="json"), settings=patience)
    run.define_metric("*", step_metric="train/global_step")
    return Tracker(lambda step, values: run.log({**values, "train/global_step": step}), run.finish)


TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}


class Trackers:
    def __init__(self, settings: OutputKeys, display: Display) -> None:
        self._display = display
        self._open: dict[str, Tracker] = {}
        for name in TRACKERS if "all" in settings.report_to else settings.report_to:
            if name in TRACKERS:
                with self._dropped_on_failure(name):
                    self._open[name] = TRACKERS[name](settings)
            elif name.lower() not in ("none", "false"):
                display.say(f"Warning: nothing is reported to {name}. `report_to` can be {' or '.join(TRACKERS)}.")

    def log(self, entry: HistoryEntry) -> None:
        """Under the names that transformers gives its metrics."""
        values = {
            key.replace("eval_", "eval/", 1) if key.startswith("eval_") else f"train/{key}": value
            for key, value in entry.items()
            if key != "step" and value is not None
        }
        for name, tracker in list(self._open.items()):
            with self._dropped_on_failure(name):
                tracker.log(entry["step"], values)

    def close(self) -> None:
        for name, tracker in list(self._open.items()):
            with self._dropped_on_failure(name):
                tracker.close()

    @contextmanager
    def _dropped_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each library has its own types
            self._open.pop(name, None)
            remedy = f" Run `pip install {name}`." if isinstance(error, ImportError) else ""
            self._display.say(f"Warning: training goes on without reports to {name} ({error}).{remedy}")
