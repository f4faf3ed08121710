"""DP's collectives in two tiers, so that a node sends its part of a gradient once, however many replicas it has."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .group import Group, Pending


def replicas_per_block(nodes: Sequence[int]) -> int:
    """Given each replica's node: the largest size for which every consecutive block of replicas lies in one node."""
    count = len(nodes)
    sizes = (size for size in range(count, 0, -1) if count % size == 0)
    return next(size for size in sizes if all(nodes[at] == nodes[at - at % size] for at in range(count)))


@dataclass(frozen=True)
class TieredGroup(Group):
    """It gives what the flat group of its ranks gives. It waits for the first tier: on a GPU, only its stream does."""

    within: Group = field(kw_only=True)  # this rank's block
    between: Group = field(kw_only=True)  # the ranks at the same place in every block

    def all_gather(self, share: Tensor) -> Pending:
        pending = self.within.all_gather(self.between.all_gather(share).wait())
        return Pending(pending.work, lambda: _transposed(pending.result(), self.within.size, self.between.size))

    def reduce_scatter(self, whole: Tensor) -> Pending:
        by_place = _transposed(whole, self.between.size, self.within.size)
        return self.between.reduce_scatter(self.within.reduce_scatter(by_place).wait())

    def sum_in_place(self, tensor: Tensor) -> None:
        self.within.sum_in_place(tensor)
        self.between.sum_in_place(tensor)


def _transposed(shares: Tensor, rows: int, columns: int) -> Tensor:
    """The first axis holds a table of equal shares row by row, and afterwards column by column."""
    return torch.unflatten(shares, 0, (rows, columns, -1)).transpose(0, 1).flatten(0, 2)
