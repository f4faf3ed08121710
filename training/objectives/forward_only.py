"""Passes without gradients, for the validation set and the reference."""

import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ...corpus.batches.examples import Examples
from ...corpus.batches.order import BatchOrder
from ...errors import UserError
from ...parallel.comm.control import Control
from ...runtime.display import Display
from ..config.learning_rate import count_of
from ..config.settings import Settings
from ..engine.engine import Engine
from ..engine.loss import LogProbabilities, predicted_labels
from .objective import Objective

ITEMS_A_PASS = 256  # enough to fill a pipeline
REFERENCE_FILE = "reference_logps.safetensors"

Batch = tuple[Examples, list[int]]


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
    metrics = objective.evaluation(items, values, labels, reference)
    seconds = time.perf_counter() - started
    metrics |= {
        "runtime": seconds,
        "samples_per_second": len(items) / seconds,
        "steps_per_second": math.ceil(len(items) / settings.per_device_eval_batch_size) / seconds,
    }
    return {f"eval_{name}": value for name, value in metrics.items()}


class Reference:
    """The engine computes its log-probabilities once, before training, so there is no second model.

    For each set of items, by its digest, they are `[items, together]` in fp64. An item that was never needed is NaN.
    """

    def __init__(self, sets: Iterable[Examples], together: int) -> None:
        self._together = together
        self._values = {items.digest: torch.full((len(items), together), torch.nan).double() for items in sets}
        self.is_needed = bool(self._values)
        self.source: str | None = None  # the fingerprint of its weights

    def of(self, items: Examples, indices: Sequence[int]) -> Tensor:
        """Zero if it holds no sets, as for a loss without a reference."""
        zeros = torch.zeros(len(indices), self._together).double()
        return self._values[items.digest][indices] if self._values else zeros

    def lacking(self, batches: Iterable[Batch]) -> list[Batch]:
        """Each item at most once."""
        wanted = {digest: values[:, 0].isnan() for digest, values in self._values.items()}
        found = []
        for items, indices in batches if wanted else ():
            if new := [index for index in dict.fromkeys(indices) if wanted[items.digest][index]]:
                wanted[items.digest][new] = False
                found.append((items, new))
        return found

    def compute(self, batches: Sequence[Batch], engine: Engine, display: Display) -> None:
        """With the weights that the engine holds."""
        done, total = 0, sum(len(indices) for _, indices in batches)
        with display.progress("Reference", total) as show:
            # A kernel's first build is for one shape, and may round otherwise than the one that step 1 will run.
            for items, indices in reversed(batches):
                values = log_probabilities(engine, items, indices, self._together)[0].view(len(indices), -1)
                if not values.isfinite().all():
                    raise UserError("The reference's log-probabilities are not finite. Check its weights, or use bf16.")
                self._values[items.digest][indices] = values
                done += len(indices)
                show(done, f"{done:,} of {total:,} {'pairs' if self._together == 2 else 'examples'}", done == total)

    def files(self) -> dict[str, bytes]:
        """For a checkpoint."""
        return {REFERENCE_FILE: safetensors.torch.save(self._values)} if self._values else {}

    def restore(self, folders: Sequence[Path], crc32: int | None, control: Control) -> None:
        """From any rank whose folders of the checkpoint have an intact file."""
        saved = None
        for folder in folders:
            with suppress(OSError):
                if zlib.crc32(content := (folder / REFERENCE_FILE).read_bytes()) == crc32:
                    saved = {digest: values.tolist() for digest, values in safetensors.torch.load(content).items()}
        for digest, values in (control.first(saved) or {}).items():
            if digest in self._values:
                self._values[digest] = torch.tensor(values, dtype=torch.float64)


def batches_to_come(train: Examples, order: BatchOrder, steps: range, validation: Examples | None) -> Iterator[Batch]:
    """As the steps will group them, so that in half precision too the first step finds its own values."""
    for step in steps[: 2 * order.steps_per_epoch] if not order.drop_last else steps:
        yield train, order.step_examples(step)
    if validation:
        yield from ((validation, indices) for indices in in_chunks(len(validation)))
