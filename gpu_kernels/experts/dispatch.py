"""Sorts pairs of a token and an expert by counting them, and sums each token's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, power_of_two, warps_for

PAIRS = 128  # that one program places, by comparing each with all the others
TILE_ROWS = 128
LISTED_TILES = 16  # by one program
COMBINED_COLUMNS = 2048


def sort_by_expert(choices: Tensor, weights: Tensor, own: range) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The list of tiles has their number, and then each one's expert, first row and end."""
    pairs, most_rows = choices.numel(), len(choices) * min(choices.shape[1], len(own))
    programs, most_tiles = blocks(pairs, PAIRS), most_rows // TILE_ROWS + len(own)
    counts = choices.new_zeros(1 + len(own) * programs)  # by expert and then by program, after a zero
    launch(_count, programs, (choices, counts), (pairs,), (own.start, len(own), PAIRS))
    starts = counts.cumsum(0, dtype=torch.int32)

    tokens, row_weights, rows = choices.new_empty(most_rows), weights.new_empty(most_rows), torch.empty_like(choices)
    tensors = (choices, weights, starts, tokens, row_weights, rows)
    launch(_place, programs, tensors, (pairs,), (own.start, len(own), choices.shape[1], PAIRS))

    offsets, tiles = choices.new_empty(len(own) + 1), choices.new_empty(1 + 3 * most_tiles)
    constants = (len(own), power_of_two(len(own)), TILE_ROWS, LISTED_TILES)
    launch(_list_tiles, blocks(most_tiles, LISTED_TILES), (starts, offsets, tiles), (programs,), constants)
    return offsets, tokens, row_weights, rows, tiles


def combine(by_row: Tensor, rows: Tensor, start: Tensor | None) -> Tensor:
    (tokens, choices), width = rows.shape, by_row.shape[1]
    output, block = by_row.new_empty(tokens, width), min(COMBINED_COLUMNS, power_of_two(width))
    tensors, programs = (by_row, rows, start, output), tokens * blocks(width, block)
    launch(_combine, programs, tensors, (), (width, choices, block), warps_for(2 * block))
    return output


@triton.jit
def _own_experts(
    choices: tl.tensor, pairs: tl.tensor, FIRST: tl.constexpr, OWN: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's pairs, their experts counted from the rank's first, and which of those it has."""
    places = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    experts = tl.load(choices + places, places < pairs, -1) - FIRST
    return places, experts, (experts >= 0) & (experts < OWN)


@triton.jit(do_not_specialize=["pairs"])
def _count(
    choices: tl.tensor, counts: tl.tensor, pairs: tl.tensor, FIRST: tl.constexpr, OWN: tl.constexpr, PAIRS: tl.constexpr
) -> None:
    _, experts, is_own = _own_experts(choices, pairs, FIRST, OWN, PAIRS)
    alike = tl.sum((experts[:, None] == experts[None, :]).to(tl.int32), 0)
    tl.store(counts + 1 + experts * tl.num_programs(0) + tl.program_id(0), alike, is_own)


@triton.jit(do_not_specialize=["pairs"])
def _place(
    choices: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    tokens: tl.tensor,
    row_weights: tl.tensor,
    rows: tl.tensor,
    pairs: tl.tensor,
    FIRST: tl.constexpr,
    OWN: tl.constexpr,
    CHOICES: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    places, experts, is_own = _own_experts(choices, pairs, FIRST, OWN, PAIRS)
    earlier = tl.sum(((experts[:, None] == experts[None, :]) & (places[:, None] < places[None, :])).to(tl.int32), 0)
    row = tl.load(starts + experts * tl.num_programs(0) + tl.program_id(0), is_own, 0) + earlier
    tl.store(tokens + row, places // CHOICES, is_own)
    tl.store(row_weights + row, tl.load(weights + places, is_own), is_own)
    tl.store(rows + places, tl.where(is_own, row, -1), places < pairs)


@triton.jit(do_not_specialize=["stride"])
def _list_tiles(
    starts: tl.tensor,
    offsets: tl.tensor,
    tiles: tl.tensor,
    stride: tl.tensor,
    OWN: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    LISTED: tl.constexpr,
) -> None:
    experts = tl.arange(0, BLOCK)
    firsts = tl.load(starts + experts * stride, experts < OWN, 0)
    ends = tl.load(starts + (experts + 1) * stride, experts < OWN, 0)
    counts = (ends - firsts + ROWS - 1) // ROWS
    if tl.program_id(0) == 0:
        tl.store(offsets, 0)
        tl.store(offsets + 1 + experts, ends, experts < OWN)
        tl.store(tiles, tl.sum(counts))
    numbers = tl.program_id(0) * LISTED + tl.arange(0, LISTED)
    in_expert = numbers[:, None] - (tl.cumsum(counts) - counts)[None, :]
    is_its, exists = (in_expert >= 0) & (in_expert < counts[None, :]), numbers < tl.sum(counts)
    first = tl.sum(tl.where(is_its, firsts[None, :] + in_expert * ROWS, 0), 1)
    end = tl.minimum(first + ROWS, tl.sum(tl.where(is_its, ends[None, :], 0), 1))
    tl.store(tiles + 1 + 3 * numbers, tl.sum(tl.where(is_its, experts[None, :], 0), 1), exists)
    tl.store(tiles + 2 + 3 * numbers, first, exists)
    tl.store(tiles + 3 + 3 * numbers, end, exists)


@triton.jit
def _combine(
    by_row: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    per_token: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // per_token).to(tl.int64)
    columns = tl.program_id(0) % per_token * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if start is not None:
        total += tl.load(start + token * WIDTH + columns, columns < WIDTH)
    for choice in tl.static_range(CHOICES):
        row = tl.load(rows + token * CHOICES + choice).to(tl.int64)
        total += tl.load(by_row + row * WIDTH + columns, columns < (row >= 0).to(tl.int32) * WIDTH, 0.0)
    tl.store(output + token * WIDTH + columns, total, columns < WIDTH)
