"""Context parallelism: each rank has a run of a pass's tokens. For a token mixer they trade these for heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .comm.group import Group
from .partition import partition, shifted

Columns = Sequence[Sequence[range]]  # by rank, those of its heads. Ranks that share a KV head have the same columns


class ContextSplit:
    """A rank that is left without a token computes on a stand-in, which reaches no other rank and gets no gradient."""

    def __init__(self, group: Group, tokens: range) -> None:
        """`tokens` are places in a micro-batch."""
        shares = [partition(len(tokens), group.size, index) for index in range(group.size)]
        self.group, self.tokens, self.own = group, tokens, shifted(shares[group.index], tokens.start)
        self._lengths = list(map(len, shares))

    def to_heads(self, values: Tensor, columns: Columns) -> Tensor:
        """From all columns of this rank's tokens, to its columns of all tokens."""
        outgoing = [torch.cat(_selected(values[: len(self.own)], runs), 1) for runs in columns]
        result = values.new_empty(sum(self._lengths), outgoing[self.group.index].shape[1])
        self.group.all_to_all(torch.split(result, self._lengths), outgoing)
        return result

    def to_tokens(self, values: Tensor, columns: Columns, width: int) -> Tensor:
        """The other way. It sums shared columns, so each of the two is the other's backward pass."""
        incoming = [values.new_empty(len(self.own), sum(map(len, runs))) for runs in columns]
        self.group.all_to_all(incoming, torch.split(values.contiguous(), self._lengths))
        result = values.new_zeros(max(1, len(self.own)), width)
        for runs, received in zip(columns, incoming, strict=True):
            parts = torch.split(received, list(map(len, runs)), 1)
            for total, part in zip(_selected(result[: len(self.own)], runs), parts, strict=True):
                total.add_(part)
        return result


def _selected(values: Tensor, runs: Sequence[range]) -> list[Tensor]:
    return [values[:, run.start : run.stop] for run in runs]
