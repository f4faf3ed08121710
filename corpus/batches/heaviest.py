"""A step that is at least as heavy as every step of a run."""

import numpy as np

from .examples import Examples
from .order import BatchOrder

MOST_EPOCHS = 1000
MOST_ROWS = 5_000_000  # over all epochs. They take a second, and 300 MB


def heaviest_step(items: Examples, order: BatchOrder, steps: int) -> list[int]:
    """The tokens of the longest row of any step, then of the longest that is second in its step, and so on.

    It is empty for a run that is too long to look through, and where all items have equally long rows.
    """
    epochs, longest = -(-steps // order.steps_per_epoch), items.longest_rows()
    rows = min(steps * order.global_batch, epochs * order.epoch_length) * max(1, items.rows / len(items))
    if epochs > MOST_EPOCHS or rows > MOST_ROWS or longest.min() == longest.max():
        return []
    heaviest = np.zeros(0, dtype=np.int64)
    for epoch in range(epochs):
        stop = min(order.epoch_length, (steps - epoch * order.steps_per_epoch) * order.global_batch)
        places, lengths = items.rows_of(order.of_epoch(epoch, 0, stop).numpy())
        step_of_row = places // order.global_batch
        bands = step_of_row * (lengths.max() + 1)  # so that one sort orders each step by itself
        ranks = np.arange(len(places)) - np.searchsorted(step_of_row, np.arange(step_of_row[-1] + 1))[step_of_row]
        heaviest = np.pad(heaviest, (0, max(0, ranks.max() + 1 - len(heaviest))))
        np.maximum.at(heaviest, ranks, bands - np.sort(bands - lengths))
    return list(map(int, heaviest))
