"""Grouped matmuls for experts. They gather their tokens as they load them, and read all sizes from the GPU's memory."""

import functools
from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..launch import blocks, launch, power_of_two
from .dispatch import TILE_ROWS

NARROWEST = 16  # that `tl.dot` takes


class Groups(Protocol):
    @property
    def offsets(self) -> Tensor: ...
    @property
    def tokens(self) -> Tensor: ...
    @property
    def tiles(self) -> Tensor: ...
    @property
    def usual_rows(self) -> int: ...


class Tiles(NamedTuple):
    """Each has `TILE_ROWS` rows."""

    columns: int
    depth: int  # of one step along the summed axis
    stages: int
    bulk_copies: bool = False


WIDE = Tiles(256, 64, 4, bulk_copies=True)  # for Hopper's 227 kB of shared memory
NARROW = Tiles(128, 64, 3)  # for 99 kB
SMALL = Tiles(64, 32, 2)  # for fp32, and cards before Ampere


@functools.cache
def tiles_for(device: torch.device, itemsize: int) -> Tiles:
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return SMALL if itemsize > 2 or generation < 8 else WIDE if generation in (9, 10) else NARROW


def grouped_matmul(
    inputs: Tensor,
    matrices: Tensor,
    groups: Groups,
    by_token: bool,
    scale: float = 1.0,
    update: tuple[Tensor, Tensor] | None = None,
    first_row: int = 0,
) -> Tensor:
    (experts, depth, width), tiles = matrices.shape, tiles_for(inputs.device, inputs.itemsize)
    columns, step = _fitted(width, tiles.columns), _fitted(depth, tiles.depth)
    inputs, output = inputs.contiguous(), inputs.new_empty(len(groups.tokens), width)
    left, right = inputs, matrices
    if bulk := tiles.bulk_copies and columns == tiles.columns and not (depth % tiles.depth or width % 8):
        left = inputs if by_token else TensorDescriptor(inputs, [len(inputs), depth], [depth, 1], [TILE_ROWS, step])
        if matrices.stride(1) == 1:
            right = TensorDescriptor(matrices, [experts * width, depth], [depth, 1], [columns, step])
        else:
            right = TensorDescriptor(matrices, [experts * depth, width], [width, 1], [step, columns])
    thin_shape = (update[1].shape[1], *update[1].stride()[1:]) if update else (0, 0, 0)
    tensors = (left, right, *(update or (None, None)), groups.tokens if by_token else None, groups.tiles, output)
    constants = (width, depth, *matrices.stride()[1:], *thin_shape, scale, TILE_ROWS, columns, step, bulk)
    # Enough for balanced routing. Programs that found no tile would take time too, so with more, each takes several.
    programs = (groups.usual_rows // TILE_ROWS + experts) * blocks(width, columns)
    launch(_grouped_matmul, programs, tensors, (first_row,), constants, _warps(TILE_ROWS * columns), tiles.stages)
    return output


def add_grouped_products(
    total: Tensor, left: Tensor, right: Tensor, groups: Groups, by_token: tuple[bool, bool], keep: bool
) -> None:
    (experts, height, width), tiles = total.shape, tiles_for(left.device, left.itemsize)
    rows, columns = _fitted(height, TILE_ROWS), _fitted(width, tiles.columns)
    tensors = (total, left.contiguous(), right.contiguous(), groups.tokens, groups.offsets)
    programs = experts * blocks(height, rows) * blocks(width, columns)
    constants = (height, width, *by_token, rows, columns, tiles.depth)
    launch(_grouped_products, programs, tensors, (int(keep),), constants, _warps(rows * columns), tiles.stages)


def _fitted(size: int, most: int) -> int:
    return min(most, max(NARROWEST, power_of_two(size)))


def _warps(sums: int) -> int:
    return 8 if sums > 128 * 128 else 4


@triton.jit
def _below(places: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A mask that costs nothing where the blocks fill the axis."""
    return tl.full(places.shape, 1, tl.int1) if SIZE % BLOCK == 0 else places < SIZE


@triton.jit
def _add_product(
    sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    has_column: tl.tensor,
    DEPTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """`rows` and `columns` point to their first values."""
    for start in tl.range(0, DEPTH, STEP, num_stages=STAGES):
        places = start + tl.arange(0, STEP)
        inside = _below(places, DEPTH, STEP)
        left = tl.load(rows[:, None] + places[None, :], inside[None, :], 0.0)
        right = tl.load(columns[None, :] + places[:, None] * DEPTH_STRIDE, inside[:, None] & has_column[None, :], 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["first_row"])
def _grouped_matmul(
    inputs: tl.tensor,
    matrices: tl.tensor,
    thin_inputs: tl.tensor,
    thin_matrices: tl.tensor,
    tokens: tl.tensor,
    tiles: tl.tensor,
    output: tl.tensor,
    first_row: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    THIN_DEPTH: tl.constexpr,
    THIN_DEPTH_STRIDE: tl.constexpr,
    THIN_COLUMN_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BULK: tl.constexpr,
) -> None:
    """With `BULK`, the matrices and the inputs that need no gathering are descriptors for the copy engine."""
    per_tile: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    for work in range(tl.program_id(0), tl.load(tiles) * per_tile, tl.num_programs(0)):
        tile = tiles + 1 + work // per_tile * 3
        expert, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        if end > first_row:
            first_column = work % per_tile * COLUMNS
            rows, columns = start + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
            has_column, read = _below(columns, WIDTH, COLUMNS), tl.minimum(rows, end - 1).to(tl.int64)
            sums = tl.zeros((ROWS, COLUMNS), tl.float32)
            if THIN_DEPTH > 0:
                thin_rows = thin_inputs + read * THIN_DEPTH
                thin_columns = thin_matrices + expert.to(tl.int64) * THIN_DEPTH * WIDTH + columns * THIN_COLUMN_STRIDE
                sums = _add_product(sums, thin_rows, thin_columns, has_column, THIN_DEPTH, THIN_DEPTH_STRIDE, 16, 1)
            if tokens is not None:
                read = tl.load(tokens + read).to(tl.int64)
            if BULK:
                for at in range(0, DEPTH, STEP):
                    if tokens is None:
                        left = inputs.load([start, at])
                    else:
                        left = tl.load(inputs + read[:, None] * DEPTH + (at + tl.arange(0, STEP))[None, :])
                    if DEPTH_STRIDE == 1:
                        right = matrices.load([expert * WIDTH + first_column, at]).T
                    else:
                        right = matrices.load([expert * DEPTH + at, first_column])
                    sums = tl.dot(left, right, sums)
            else:
                own = matrices + expert.to(tl.int64) * DEPTH * WIDTH + columns * COLUMN_STRIDE
                sums = _add_product(sums, inputs + read * DEPTH, own, has_column, DEPTH, DEPTH_STRIDE, STEP, None)
            places = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
            tl.store(output + places, sums * SCALE, (rows < end)[:, None] & has_column[None, :])


@triton.jit(do_not_specialize=["keep"])
def _grouped_products(
    total: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    tokens: tl.tensor,
    offsets: tl.tensor,
    keep: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    LEFT_BY_TOKEN: tl.constexpr,
    RIGHT_BY_TOKEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    per_expert: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS * across
    expert, tile = tl.program_id(0) // per_expert, tl.program_id(0) % per_expert
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    if (keep != 0) & (start == end):
        return
    rows, columns = tile // across * ROWS + tl.arange(0, ROWS), tile % across * COLUMNS + tl.arange(0, COLUMNS)
    has_row, has_column = _below(rows, HEIGHT, ROWS)[:, None], _below(columns, WIDTH, COLUMNS)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    # Tokens are looked up a step ahead, or the loads that depend on them could not be pipelined.
    ahead = tl.load(tokens + start + tl.arange(0, STEP), start + tl.arange(0, STEP) < end, 0)
    for at in range(start, end, STEP):
        pairs = at + tl.arange(0, STEP)
        of_left = (ahead if LEFT_BY_TOKEN else pairs).to(tl.int64)
        of_right = (ahead if RIGHT_BY_TOKEN else pairs).to(tl.int64)
        ahead = tl.load(tokens + tl.minimum(pairs + STEP, end - 1))
        first = tl.load(left + of_left[None, :] * HEIGHT + rows[:, None], has_row & (pairs < end)[None, :], 0.0)
        second = tl.load(right + of_right[:, None] * WIDTH + columns[None, :], (pairs < end)[:, None] & has_column, 0.0)
        sums = tl.dot(first, second, sums, input_precision="ieee")
    places = total + expert.to(tl.int64) * HEIGHT * WIDTH + rows[:, None] * WIDTH + columns[None, :]
    if keep != 0:  # it need not wait for the old values, and each has one writer, so the order is fixed
        tl.atomic_add(places, sums, has_row & has_column, sem="relaxed")
    else:
        tl.store(places, sums, has_row & has_column)
