"""From one side of the layer to the hidden values, or to their gradient."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..dropout import kept
from ..launch import blocks, multiprocessors
from .sides import Masks, Side, find_branch, load_tile, share_out, tile
from .sums import SharedSums, store_sum, terms_at_once
from .tiles import Grid, tiles_for

LEAST_SPAN = 512  # with fewer features a program, adding the terms takes longer than sharing saves


def narrow(wide: Tensor, factors: Tensor, side: Side, masks: Masks, scale: float, sums: SharedSums) -> Tensor:
    tokens = wide.shape[0]
    thin, grid = wide.new_empty(tokens, side.hidden), _grid(wide.device, tokens, side, masks.least_kept, scale)
    grid.launch(_narrow, wide.contiguous(), factors, thin, masks.token_keys, masks.column_keys, *sums.buffers(grid))
    return thin


@functools.lru_cache
def _grid(device: torch.device, tokens: int, side: Side, least_kept: int | None, scale: float) -> Grid:
    tiles = tiles_for(device, "narrow" if least_kept is None else "narrow_masked", side.rank_block)
    token_blocks, size = blocks(tokens, tiles.tokens), tiles.tokens * side.rank_block
    span, per_block = share_out(side.branches, LEAST_SPAN, tiles.load * multiprocessors(device) // max(1, token_blocks))
    constants = (scale, least_kept, *side, tiles.tokens, tiles.features, terms_at_once(size, tiles.warps))
    return Grid(token_blocks * per_block, (tokens, span, per_block), constants, tiles, size)


@triton.jit(do_not_specialize=["token_keys", "tokens", "span", "per_block"])
def _narrow(
    wide: tl.tensor,
    factors: tl.tensor,
    thin: tl.tensor,
    token_keys: tl.tensor,
    column_keys: tl.tensor,
    terms: tl.tensor,
    arrivals: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    per_block: tl.tensor,
    SCALE: tl.constexpr,
    LEAST_KEPT: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    FEATURE_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    BRANCHES: tl.constexpr,
    BRANCH_COUNT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """The programs of a block of tokens run together, so branches that read the same inputs find them in the cache."""
    block = tl.program_id(0) // per_block
    own, factor, feature, count, place = find_branch(tl.program_id(0) % per_block, span, BRANCHES, BRANCH_COUNT)
    first, left = block.to(tl.int64) * TOKENS, tokens - block * TOKENS
    wide, rows, ranks = wide + first * WIDTH + feature, tl.arange(0, TOKENS), tl.arange(0, RANK_BLOCK)
    if token_keys is not None:
        row_keys = tl.load(token_keys + first + rows, rows < left)
    total = tl.zeros([TOKENS, RANK_BLOCK], tl.float32)
    for start in range(place * FEATURES, count, (count + span - 1) // span * FEATURES):
        features = start + tl.arange(0, FEATURES)
        values = load_tile(wide, rows, features, left, count, WIDTH)
        if token_keys is not None:
            keys = tl.load(column_keys + own // RANK * WIDTH + features, features < count)
            values = tl.where(kept(row_keys[:, None], keys[None, :], LEAST_KEPT), values, 0.0)
        weights = load_tile(factors + factor, features, ranks, count, RANK, FEATURE_STRIDE, RANK_STRIDE)
        total = tl.dot(values, weights, total)

    leader, parts = block * per_block, 0  # of the programs that have these hidden values
    for index in tl.static_range(BRANCH_COUNT):
        programs = (BRANCHES[index][3] + span - 1) // span
        leader += tl.where(own > BRANCHES[index][0], programs, 0)
        parts += tl.where(own == BRANCHES[index][0], programs, 0)
    at, inside = tile(thin + first * HIDDEN + own, rows, ranks, left, RANK, HIDDEN)
    store_sum(total * SCALE, at, inside, 0, terms, arrivals, leader, parts, TOKENS * RANK_BLOCK, AT_ONCE)
