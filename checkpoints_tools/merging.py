"""Adds adapters to a piece of a model, and rounds the sum so that it keeps what they learned."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..parallel.shards import Piece
from .adapter import Adapter
from .rounding import Rounder, chunks, is_as_fine, lies_on_grid, narrowed

QUIET_COLUMN = 1 / 8  # of the mean. Such a column's updates are judged by their own size, and not by their row's
# An update that stands for itself is stochastic below 0.79 spacings, where the errors of the larger ones cancel.
OWN_DEVIATION = 0.5 / 0.79


def merged(piece: Piece, value: Tensor, adapters: Sequence[Adapter], dtype: torch.dtype) -> Tensor:
    """If `value` lies on the grid of `dtype`, each element of the result is the same in any piece."""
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
    rounder, result = Rounder(piece, dtype, value.device), torch.empty_like(value, dtype=dtype)
    for rows in chunks(piece):
        exact = own[rows].to(torch.float32, copy=True)
        result[rows] = rounder(exact, (exact - value[rows]).abs_().mul_(OWN_DEVIATION).float(), rows)
    return result


def _added(piece: Piece, value: Tensor, updates: Sequence[tuple[Tensor, Tensor]], dtype: torch.dtype) -> Tensor:
    if not updates:
        return value.to(dtype)
    ups, downs = zip(*updates, strict=True)
    up, down, (own_rows, own_columns) = torch.cat(ups, 1), torch.cat(downs), piece.slices
    # The root mean squares of the whole update's rows and columns, without forming it.
    by_row = ((up[own_rows] @ (down @ down.T)) * up[own_rows]).sum(1).div(down.shape[1]).abs().sqrt().float()
    by_column = ((up.T @ up @ down) * down).sum(0).abs()
    by_column = (by_column / by_column.mean()).sqrt()[own_columns].float()
    by_column = by_column.where(by_column < QUIET_COLUMN, 1)
    up, down = up[own_rows], down[:, own_columns].contiguous()
    rounder, result = Rounder(piece, dtype, value.device), torch.empty_like(value, dtype=dtype)
    for rows in chunks(piece):
        exact = value[rows].to(torch.float64, copy=True).addmm_(up[rows], down).float()
        result[rows] = rounder(exact, by_row[rows].outer(by_column), rows)
    return result
