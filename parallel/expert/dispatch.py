"""Dropless dispatch: a row for each pair of a token and one of this rank's experts, sorted by expert.

The kernels never tell the host how many rows there are. So their tensors have room for the most that any routing can
give, and hold nothing of meaning past the last expert's rows.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device import fused


class Dispatch(NamedTuple):
    offsets: Tensor  # where each expert's rows start, and then the end
    tokens: Tensor  # by row
    weights: Tensor  # the router's, by row
    rows: Tensor  # `[tokens, choices]`, and -1 where the expert is another rank's
    tiles: Tensor | None  # how the kernels' matmuls cut the rows
    usual_rows: int  # with balanced routing

    @classmethod
    def of(cls, choices: Tensor, weights: Tensor, own: range, experts: int) -> "Dispatch":
        """A token's `choices` all differ."""
        return cls(*sort_by_expert(choices, weights, own), usual_rows=choices.numel() * len(own) // experts)

    def by_choice(self, by_row: Tensor) -> Tensor:
        """With zeros for the other ranks' experts."""
        return F.pad(by_row, (0, 1))[self.rows]


@fused("experts.dispatch")
def sort_by_expert(
    choices: Tensor, weights: Tensor, own: range
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """The tensors of a `Dispatch`. An expert's tokens stay in order, so its sums are the same at every run."""
    experts, pairs = choices.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(own.start, own.stop + 1, device=choices.device))
    pairs, rows = pairs[ends[0] : ends[-1]], torch.full_like(choices, -1)
    rows.view(-1)[pairs] = torch.arange(len(pairs), dtype=rows.dtype, device=rows.device)
    return ends - ends[0], pairs // choices.shape[1], weights.flatten()[pairs], rows, None


@fused("experts.dispatch")
def combine(by_row: Tensor, rows: Tensor, start: Tensor | None) -> Tensor:
    """Each token's sum of its rows, in fp32, added to `start`."""
    total = (
        by_row.new_zeros(len(rows), by_row.shape[1], dtype=torch.float32) if start is None else start.float().clone()
    )
    for choice in rows.T:
        (tokens,) = (choice >= 0).nonzero(as_tuple=True)
        total.index_add_(0, tokens, by_row.index_select(0, choice[tokens]).float())
    return total.to(by_row.dtype)
