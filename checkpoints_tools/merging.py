"""Adds adapters to a piece of a model, and rounds the sum so that it keeps what they learned."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..parallel.shards import Piece
from .adapter import Adapter
from .rounding import Deviation, as_rows, is_as_fine, lies_on_grid, narrowed, rounded

QUIET_COLUMN = 1 / 8  # of the mean. Such a column's updates are judged by their own size, and not by their row's


def merged(piece: Piece, value: Tensor, adapters: Sequence[Adapter], dtype: torch.dtype) -> Tensor:
    """`piece` has whole rows. If `value` lies on the grid of `dtype`, each has the same result in any piece."""
    updates: list[tuple[Tensor, Tensor]] = []
    for adapter in adapters:
        if adapter.holds(piece.name):
            value, updates = _replaced(piece, value, adapter, dtype), []
        elif factors := adapter.factors(piece.name):
            # In fp64, the order of a product's sums does not show in fp32.
            up, down = (factor.to(value.device, torch.float64) for factor in factors)
            updates.append((up * adapter.lora.scale, down))
    if lies_on_grid(value, dtype):
        return _added(piece, value, updates, dtype)
    return narrowed(piece, _added(piece, value, updates, torch.float32), dtype)


def merged_to_nearest(piece: Piece, value: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """As in the runs that release 0.8.0 began: each adapter by itself, and rounded to the type of `value`."""
    for adapter in adapters:
        if adapter.holds(piece.name):
            value = adapter.read(piece).to(value)
        elif factors := adapter.factors(piece.name):
            (up, down), (rows, columns) = (factor.to(value.device).float() for factor in factors), piece.slices
            value = value.float().addmm(up[rows], down[:, columns], alpha=adapter.lora.scale).to(value.dtype)
    return value


def _replaced(piece: Piece, value: Tensor, adapter: Adapter, dtype: torch.dtype) -> Tensor:
    """By a tensor that trained whole. If it did so through a 16-bit copy, that copy is the model."""
    own = adapter.read(piece).to(value.device)
    if is_as_fine(dtype, adapter.precision) or is_as_fine(dtype, own.dtype):
        return own.to(dtype)
    rows = as_rows(own)
    by_row = torch.linalg.vector_norm(rows - as_rows(value), dim=1, dtype=torch.float64) / math.sqrt(rows.shape[1])
    deviation = Deviation(by_row, by_row.new_ones(rows.shape[1]))
    return rounded(piece, value, lambda part: rows[part].to(torch.float32, copy=True), deviation, dtype)


def _added(piece: Piece, value: Tensor, updates: Sequence[tuple[Tensor, Tensor]], dtype: torch.dtype) -> Tensor:
    if not updates:
        return value.to(dtype)
    ups, downs = zip(*updates, strict=True)
    whole_up, down = torch.cat(ups, 1), torch.cat(downs)
    up = whole_up[piece.slices[0]]
    # The root mean squares of the update's rows, and of its columns over their mean, without forming it.
    by_row = (up @ (down @ down.T) * up).sum(1).div(down.shape[1]).abs().sqrt()
    by_column = (whole_up.T @ whole_up @ down * down).sum(0).abs()
    by_column = (by_column / by_column.mean()).sqrt()

    def exact(rows: slice) -> Tensor:
        return value[rows].to(torch.float64, copy=True).addmm_(up[rows], down).float()

    return rounded(piece, value, exact, Deviation(by_row, by_column.where(by_column < QUIET_COLUMN, 1)), dtype)
