"""Sequence parallelism: between the linear layers, each TP rank holds a share of a micro-batch's tokens.

Shares are equal. Their padding reaches no matmul and gets no gradient.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor

from ..comm.group import Awaited, Group, Pending
from ..partition import share_length

Result = TypeVar("Result")

FEWEST_PIECE_TOKENS = 32  # with only a few rows, the CPU's matmuls sum in another order


class TokenSplit:
    """One micro-batch on one TP group: moves its tokens, and queues its weight-gradient matmuls.

    Nothing in a backward pass needs a weight gradient. So each one waits in the queue, and runs either while the
    next backward collective is under way or, if `deferring`, where the pipeline's schedule has room for it.
    """

    def __init__(self, group: Group, tokens: int, dropout_keys: Tensor | None = None, overlaps: bool = False) -> None:
        self.group = group
        self.tokens = tokens
        self.dropout_keys = dropout_keys  # a random int32 for each token; None turns dropout off
        self._share = share_length(tokens, group.size)
        # Whether the forward pass multiplies one rank's share while the next one travels.
        self.overlaps = overlaps and group.size > 1 and tokens - (group.size - 1) * self._share >= FEWEST_PIECE_TOKENS
        self.deferring = False
        self.weight_gradients: deque[Callable[[], None]] = deque()

    def gather(self, share: Tensor) -> Pending:
        pending = self.group.all_gather(share)
        if share.shape[0] * self.group.size == self.tokens:
            return pending
        return Pending(pending.work, lambda: pending.result()[: self.tokens])

    def sum_and_scatter(self, partial: Tensor) -> Pending:
        padding = self._share * self.group.size - self.tokens
        return self.group.reduce_scatter(F.pad(partial, (0, 0, 0, padding)) if padding else partial)

    def arriving(self, share: Sequence[Tensor]) -> Iterator[tuple[slice, "TokenSplit", list[Tensor]]]:
        """A `gather` of several tensors, share by share and this rank's first."""
        for number, index in enumerate(self.group.upstream, 1):
            passing = [self.group.pass_on(part) for part in share if number < self.group.size]
            rows, piece = self._run(index * self._share, self._share)
            yield rows, piece, [part[: piece.tokens] for part in share]
            share = [part.wait() for part in passing]

    def sum_as_computed(self, partial: Callable[[slice, "TokenSplit"], Tensor]) -> Tensor:
        """A `sum_and_scatter`, share by share and this rank's last. The order of each sum is that of a ring."""
        passing = None
        for index in (*self.group.upstream[1:], self.group.index):
            total = partial(*self._run(index * self._share, self._share))
            total = F.pad(total, (0, 0, 0, self._share - len(total))) if len(total) < self._share else total
            total = total.add_(passing.wait()) if passing else total
            passing = None if index == self.group.index else self.group.pass_on(total)
        return total

    def chunks(self, length: int) -> Iterator[tuple[slice, "TokenSplit"]]:
        """Runs of the gathered tokens, for a linear layer's local work."""
        return (self._run(start, length) for start in range(0, self.tokens, length))

    def overlap(self, pending: Awaited[Result]) -> Result:
        """Waits for a backward collective, and computes the queued weight gradients meanwhile."""
        if not self.deferring:
            self.compute_weight_gradients()
        return pending.wait()

    def compute_weight_gradients(self) -> None:
        while self.weight_gradients:
            self.weight_gradients.popleft()()

    def _run(self, start: int, length: int) -> tuple[slice, "TokenSplit"]:
        rows = slice(start, min(start + length, self.tokens))
        keys = None if self.dropout_keys is None else self.dropout_keys[rows]
        return rows, TokenSplit(self.group, rows.stop - start, keys)
