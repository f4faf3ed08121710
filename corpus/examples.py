"""Cuts cached tokens into training examples. Nothing is copied, so another `cutoff_len` needs no new cache."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from ..parallel.splits import deal
from .cache import TokenStore
from .rows import Example


class Examples(ABC):
    store: TokenStore
    longest: int  # in tokens

    @property
    def digest(self) -> str:
        return self.store.digest

    @property
    def rows(self) -> int:
        return len(self.store.offsets) - 1

    @property
    def tokens(self) -> int:
        return len(self.store.ids)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> tuple[Example, ...]: ...

    @abstractmethod
    def account(self) -> str:
        """What became of every row and token."""


class TokenRows(Examples):
    """Rows that came as ids, taken as they are."""

    def __init__(self, store: TokenStore) -> None:
        assert store.labels is not None
        self.store, self._labels = store, store.labels
        self.longest = int(np.diff(store.offsets).max())

    def __len__(self) -> int:
        return len(self.store.offsets) - 1

    def __getitem__(self, index: int) -> tuple[Example, ...]:
        span = slice(self.store.offsets[index], self.store.offsets[index + 1])
        return (Example(self.store.ids[span], self._labels[span]),)

    def account(self) -> str:
        unlabelled = self.store.rows_without_labels
        remark = f"; {unlabelled:,} of them have no label to predict" if unlabelled else ""
        return f"{_totals(self.store)}, one example a row and none cut (the longest has {self.longest:,}){remark}"


class SeparateTexts(Examples):
    """One example a text, after a BOS if the tokenizer adds one, and cut at `limit`."""

    def __init__(self, store: TokenStore, limit: int) -> None:
        self.store, self._limit = store, limit
        self._prefix = np.array([] if store.bos_id is None else [store.bos_id], dtype=np.int32)
        lengths = np.diff(store.offsets) + len(self._prefix)
        self.longest = min(limit, int(lengths.max()))
        self._cut = int((lengths > limit).sum())

    def __len__(self) -> int:
        return len(self.store.offsets) - 1

    def __getitem__(self, index: int) -> tuple[Example, ...]:
        text = self.store.ids[self.store.offsets[index] : self.store.offsets[index + 1]]
        ids = np.concatenate([self._prefix, text[: self._limit - len(self._prefix)]])
        return (Example(ids, ids),)

    def account(self) -> str:
        return f"{_totals(self.store)}, one example a row; {self._cut:,} are cut at {self._limit:,} tokens"


class PackedTexts(Examples):
    """Blocks of equal length, as LLaMA-Factory cuts them.

    It deals the rows out to its workers, which join `rows_per_batch` at a time and drop what is left of each batch.
    """

    def __init__(self, store: TokenStore, block_length: int, rows_per_batch: int, workers: int) -> None:
        self.store, self.longest = store, block_length
        rows = len(store.offsets) - 1
        first_rows = np.fromiter(_batch_starts(rows, rows_per_batch, min(workers, rows)), np.int64)
        self._batch_offsets = store.offsets[np.append(first_rows, rows)]
        self._blocks_before = np.append(0, np.cumsum(np.diff(self._batch_offsets) // block_length))

    def __len__(self) -> int:
        return int(self._blocks_before[-1])

    def __getitem__(self, index: int) -> tuple[Example, ...]:
        batch = np.searchsorted(self._blocks_before, index, side="right") - 1
        start = self._batch_offsets[batch] + (index - self._blocks_before[batch]) * self.longest
        ids = np.array(self.store.ids[start : start + self.longest])
        if self.store.bos_id is not None:
            ids[0] = self.store.bos_id
        return (Example(ids, ids),)

    def account(self) -> str:
        dropped = len(self.store.ids) - len(self) * self.longest
        return (
            f"{_totals(self.store)}, packed into {len(self):,} blocks of {self.longest:,}; {dropped:,} tokens left over"
        )


def _batch_starts(rows: int, rows_per_batch: int, workers: int) -> Iterator[int]:
    for worker in range(workers):
        yield from deal(rows, workers, worker)[::rows_per_batch]


def _totals(store: TokenStore) -> str:
    return f"{len(store.offsets) - 1:,} rows, {len(store.ids):,} tokens"
