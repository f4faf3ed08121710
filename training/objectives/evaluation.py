"""Passes without gradients, for the validation set and the reference."""

import math
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...corpus.batches.examples import Examples
from ...runtime.display import Display
from ..config.learning_rate import count_of
from ..config.settings import Settings
from ..engine.engine import Engine
from ..engine.loss import LogProbabilities, predicted_labels
from .objective import Evaluated, Objective

ITEMS_A_PASS = 256  # enough to fill a pipeline


def evaluation_interval(settings: Settings, steps: int, steps_per_epoch: int) -> int | None:
    by_steps = count_of(settings.eval_steps or settings.logging_steps, steps)
    return {"steps": by_steps, "epoch": steps_per_epoch, "no": None}[settings.eval_strategy]


def in_chunks(count: int) -> list[list[int]]:
    return [chunk.tolist() for chunk in torch.arange(count).split(ITEMS_A_PASS)]


def log_probabilities(engine: Engine, items: Examples, indices: Sequence[int], together: int) -> tuple[Tensor, Tensor]:
    """For each example of these items, that of its labels, and their number."""
    examples = [example for index in indices for example in items[index]]
    values = engine.evaluate(LogProbabilities(examples, together))
    return torch.tensor(values, dtype=torch.float64), torch.from_numpy(predicted_labels(examples))


def evaluate(
    objective: Objective[Settings],
    engine: Engine,
    items: Examples,
    reference: Tensor,
    display: Display,
    after_pass: Callable[[], None],
) -> dict[str, float]:
    """The same on every rank, but for the times."""
    settings, started, parts = objective.settings, time.perf_counter(), []
    with display.progress("Evaluating", len(items)) as show:
        for indices in in_chunks(len(items)):
            parts.append(log_probabilities(engine, items, indices, settings.examples_together))
            show(indices[-1] + 1, f"{indices[-1] + 1:,} of {len(items):,} examples", False)
            after_pass()
    values, labels = map(torch.cat, zip(*parts, strict=True))
    metrics = objective.evaluation(Evaluated(values, labels, [len(item) for item in items], reference))
    seconds = time.perf_counter() - started
    metrics |= {
        "runtime": seconds,
        "samples_per_second": len(items) / seconds,
        "steps_per_second": math.ceil(len(items) / settings.per_device_eval_batch_size) / seconds,
    }
    return {f"eval_{name}": value for name, value in metrics.items()}
