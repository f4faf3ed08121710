"""Sequence parallelism: between the linear layers, each TP rank holds a share of a micro-batch's tokens.

Shares are equal. Their padding reaches no matmul and gets no gradient.
"""

from collections import deque
from collections.abc import Callable, Iterator

import torch.nn.functional as F
from torch import Tensor

from ..comm.group import Group, Pending
from ..partition import share_length


class TokenSplit:
    """One micro-batch on one TP group: moves its tokens, and queues its weight-gradient matmuls.

    Nothing in a backward pass needs a weight gradient. So each one waits in the queue, and runs either while the
    next backward collective is under way or, if `deferring`, where the pipeline's schedule has room for it.
    """

    def __init__(self, group: Group, tokens: int, dropout_keys: Tensor | None = None, overlaps: bool = False) -> None:
        self.group = group
        self.tokens = tokens
        self.dropout_keys = dropout_keys  # a random int32 for each token; None turns dropout off
        self.overlaps = overlaps
        self.deferring = False
        self.weight_gradients: deque[Callable[[], None]] = deque()

    def gather(self, share: Tensor) -> Pending:
        pending = self.group.all_gather(share)
        if share.shape[0] * self.group.size == self.tokens:
            return pending
        return Pending(pending.work, lambda: pending.result()[: self.tokens])

    def sum_and_scatter(self, partial: Tensor) -> Pending:
        padding = share_length(self.tokens, self.group.size) * self.group.size - self.tokens
        return self.group.reduce_scatter(F.pad(partial, (0, 0, 0, padding)) if padding else partial)

    def chunks(self, length: int) -> Iterator[tuple[slice, "TokenSplit"]]:
        """Runs of the gathered tokens, for a linear layer's local work."""
        for start in range(0, self.tokens, length):
            rows = slice(start, min(start + length, self.tokens))
            keys = None if self.dropout_keys is None else self.dropout_keys[rows]
            yield rows, TokenSplit(self.group, rows.stop - start, keys)

    def overlap(self, pending: Pending) -> Tensor:
        """Waits for a backward collective, and computes the queued weight gradients meanwhile."""
        if not self.deferring:
            self.compute_weight_gradients()
        return pending.wait()

    def compute_weight_gradients(self) -> None:
        while self.weight_gradients:
            self.weight_gradients.popleft()()
