"""Casts to FP8, and transposes for the matmuls that sum over rows. A program holds a whole row, to find its scale."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch, power_of_two

COLUMNS_A_THREAD = 64
TILE = (128, 128, 4)  # of a transpose: rows, columns and warps


def cast_rows(values: Tensor, is_input: bool = False) -> tuple[Tensor, Tensor]:
    return cast_made_rows(_as_they_are, values, None, values.shape[1], parts=1, is_input=is_input)


def cast_made_rows(
    make: Any, first: Tensor, second: Tensor | None, width: int, parts: int, is_input: bool
) -> tuple[Tensor, Tensor]:
    """`make` is Triton code that gives some columns of each of a row's `parts`, which are `width` wide."""
    rows, warps = len(first), min(32, power_of_two(blocks(width, 32 * COLUMNS_A_THREAD)))
    codes, scales = new_codes(first, parts * width)
    tensors = (first.contiguous(), None if second is None else second.contiguous(), codes, scales)
    launch(_cast, rows, tensors, (), (make, is_input, width, parts, 256 * warps), warps)
    return codes, scales


def new_codes(like: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(len(like), width, dtype=torch.uint8), like.new_empty(len(like), dtype=torch.float32)


def share_shifts(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    results = torch.empty_like(left), torch.empty_like(right), left.new_empty(())
    launch(_share_shifts, 1, (left, right, *results), (len(left),), (8192,), warps=16)
    return results


def transpose(codes: Tensor, shifts: Tensor) -> Tensor:
    (rows, width), (height, across, warps) = codes.shape, TILE
    result = codes.new_empty(width, 16 * blocks(rows, 16))
    programs = blocks(rows, height) * blocks(width, across)
    launch(_transpose, programs, (codes, shifts, result), (rows,), (width, height, across), warps)
    return result


@triton.jit
def scale_for(amax: tl.tensor, IS_INPUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """And its inverse."""
    amax = tl.maximum(amax, 2.0**-50)
    if IS_INPUT:
        scale = amax * (1 / 448)
    else:
        scale = ((amax.to(tl.int32, bitcast=True) + (2**21 - 1)) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-8
    return scale, tl.div_rn(1.0, scale)


@triton.jit
def encoded(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def _as_they_are(
    values: tl.tensor, _: tl.tensor, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor]:
    return (tl.load(values + row * WIDTH + columns, columns < WIDTH, 0.0),)


@triton.jit
def _cast(
    first: tl.tensor,
    second: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    MAKE: tl.constexpr,
    IS_INPUT: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In blocks, as one would be a power of two wide."""
    row, amax = tl.program_id(0).to(tl.int64), tl.zeros([BLOCK], tl.float32)
    held = ()
    for block in tl.static_range((WIDTH + BLOCK - 1) // BLOCK):
        made = MAKE(first, second, row, block * BLOCK + tl.arange(0, BLOCK), WIDTH)
        for part in tl.static_range(PARTS):
            amax = tl.maximum(amax, tl.abs(made[part].to(tl.float32)))
        held = held + made
    scale, inverse = scale_for(tl.max(amax), IS_INPUT)
    tl.store(scales + row, scale)
    for block in tl.static_range((WIDTH + BLOCK - 1) // BLOCK):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        for part in tl.static_range(PARTS):
            at = codes + (row * PARTS + part) * WIDTH + columns
            tl.store(at, encoded(held[block * PARTS + part].to(tl.float32) * inverse), columns < WIDTH)


@triton.jit
def _products(left: tl.tensor, right: tl.tensor, at: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Their bits, which are in the order of their values."""
    return (tl.load(left + at, at < tokens, 0.0) * tl.load(right + at, at < tokens, 0.0)).to(tl.int32, bitcast=True)


@triton.jit
def _halved(times: tl.tensor) -> tl.tensor:
    return ((127 - times) << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["tokens"])
def _share_shifts(
    left: tl.tensor,
    right: tl.tensor,
    left_shifts: tl.tensor,
    right_shifts: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    tops = tl.zeros([BLOCK], tl.int32)
    for start in range(0, tokens, BLOCK):
        tops = tl.maximum(tops, _products(left, right, start + tl.arange(0, BLOCK), tokens))
    top = tl.max(tops) >> 23
    tl.store(scale, 2 * (top << 23).to(tl.float32, bitcast=True))
    for start in range(0, tokens, BLOCK):
        at = start + tl.arange(0, BLOCK)
        bits = _products(left, right, at, tokens)
        steps, mantissas = top - (bits >> 23), (bits & (2**23 - 1) | 126 << 23).to(tl.float32, bitcast=True)
        tl.store(left_shifts + at, _halved(steps >> 1), at < tokens)
        tl.store(right_shifts + at, mantissas * _halved((steps + 1) >> 1), at < tokens)


@triton.jit(do_not_specialize=["count"])
def _transpose(
    codes: tl.tensor,
    shifts: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across, padded = (WIDTH + COLUMNS - 1) // COLUMNS, (count + 15) // 16 * 16
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    inside = (columns < WIDTH)[None, :]
    tile = tl.load(codes + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], (rows < count)[:, None] & inside, 0)
    own = tl.load(shifts + rows, rows < count, 0.0)
    shifted = encoded(tile.to(tl.float8e4nv, bitcast=True).to(tl.float32) * own[:, None])
    tl.store(
        result + columns.to(tl.int64)[None, :] * padded + rows[:, None], shifted, (rows < padded)[:, None] & inside
    )
