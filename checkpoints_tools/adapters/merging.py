"""Adds adapters to a piece of a model, and rounds the sum so that it keeps what they learned."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...parallel.shards import Piece
from .adapter import Adapter
from .rounding import SAMPLED_COLUMNS, Deviation, as_rows, evenly, is_as_fine, lies_on_grid, narrowed, rounded

QUIET_COLUMN = 1 / 8  # of the mean. Such a column's updates are judged by their own size, and not by their row's
SAMPLED_ROWS = 32

_Update = tuple[Tensor, Tensor, float]  # B, A and the scale


def merged(piece: Piece, value: Tensor, adapters: Sequence[Adapter], dtype: torch.dtype) -> Tensor:
    """`piece` has whole rows. If `value` lies on the grid of `dtype`, each has the same result in any piece."""
    updates: list[_Update] = []
    for adapter in adapters:
        if adapter.holds(piece.name):
            value, updates = _replaced(piece, value, adapter, dtype), []
        elif factors := adapter.factors(piece.name):
            updates.append(factors)
    if lies_on_grid(value, dtype):
        return _added(piece, value, updates, dtype)
    return narrowed(piece, _added(piece, value, updates, torch.float32), dtype)


def merged_to_nearest(piece: Piece, value: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """As in the runs that release 0.8.0 began: each adapter by itself, and rounded to the type of `value`."""
    for adapter in adapters:
        if adapter.holds(piece.name):
            value = adapter.read(piece).to(value)
        elif factors := adapter.factors(piece.name):
            (up, down), (rows, columns) = (factor.to(value.device).float() for factor in factors[:2]), piece.slices
            value = value.float().addmm(up[rows], down[:, columns], alpha=factors[2]).to(value.dtype)
    return value


def _replaced(piece: Piece, value: Tensor, adapter: Adapter, dtype: torch.dtype) -> Tensor:
    """By a tensor that trained whole. If it did so through a 16-bit copy, that copy is the model."""
    own = adapter.read(piece).to(value.device)
    if is_as_fine(dtype, adapter.precision) or is_as_fine(dtype, own.dtype):
        return own.to(dtype)
    rows = as_rows(own)
    by_row = torch.linalg.vector_norm(rows - as_rows(value), dim=1, dtype=torch.float64) / math.sqrt(rows.shape[1])
    deviation = Deviation(by_row, by_row.new_ones(rows.shape[1]))
    return rounded(piece, value, lambda *tile: rows[tile].to(torch.float32, copy=True), deviation, dtype)


def _added(piece: Piece, value: Tensor, updates: Sequence[_Update], dtype: torch.dtype) -> Tensor:
    if not updates:
        return value.to(dtype)
    if updates[0][0].ndim == 3:
        return _added_by_expert(piece, value, updates, dtype)
    updates = [(up.to(value.device), down.to(value.device), scale) for up, down, scale in updates]
    ups, downs, scales = zip(*updates, strict=True)
    down = torch.cat(downs).double()  # in fp64, the order of a matmul's sums does not show in fp32

    def rows_of_up(rows: slice) -> Tensor:
        return torch.cat([up[rows].double() * scale for up, scale in zip(ups, scales, strict=True)], 1)

    up, (height, width) = rows_of_up(piece.slices[0]), piece.whole_shape
    by_row = (up @ down[:, evenly(SAMPLED_COLUMNS, width)]).square_().mean(1).sqrt()
    by_column = (rows_of_up(evenly(SAMPLED_ROWS, height)) @ down).square_().mean(0)
    by_column = (by_column / by_column.mean()).sqrt()

    def exact(rows: slice, columns: slice) -> Tensor:
        return value[rows, columns].to(torch.float64, copy=True).addmm_(up[rows], down[:, columns]).float()

    return rounded(piece, value, exact, Deviation(by_row, by_column.where(by_column < QUIET_COLUMN, 1)), dtype)


def _added_by_expert(piece: Piece, value: Tensor, updates: Sequence[_Update], dtype: torch.dtype) -> Tensor:
    """Each matrix of a stack is rounded as a tensor of its own."""
    shape, parts = (updates[0][0].shape[1], piece.whole_shape[1]), []
    for expert, part, rows in piece.matrices(shape[0]):
        own = [(up[expert], down[expert], scale) for up, down, scale in updates]
        parts.append(_added(Piece.of(f"{piece.name}.{expert}", shape, rows), value[part.slices_in(piece)], own, dtype))
    return torch.cat(parts)
