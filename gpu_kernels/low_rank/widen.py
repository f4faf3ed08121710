"""From the hidden values, or from their gradient, to one side of the layer."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..dropout import kept
from ..launch import blocks, multiprocessors
from .sides import Masks, Side, find_branch, load_tile, share_out, tile
from .tiles import Grid, tiles_for


def widen(
    thin: Tensor, factors: Tensor, bias: Tensor | None, wide: Tensor, side: Side, masks: Masks, keep: bool
) -> None:
    """With `keep`, it adds to what `wide` holds. With masks, the branches cover the same features and are summed."""
    assert wide.is_contiguous()
    grid = _grid(wide.device, wide.shape[0], side, masks.least_kept, keep)
    grid.launch(_widen, thin, factors, bias, wide, masks.token_keys, masks.column_keys)


@functools.lru_cache
def _grid(device: torch.device, tokens: int, side: Side, least_kept: int | None, keep: bool) -> Grid:
    if least_kept is None:
        kind, branches, summed = "widen_adding" if keep else "widen", side.branches, 1
    else:
        kind, branches, summed = "widen_masked", side.branches[:1], side.branch_count
    tiles = tiles_for(device, kind, summed * side.rank_block)
    token_blocks = blocks(tokens, tiles.tokens)
    span, per_block = share_out(branches, tiles.features, tiles.load * multiprocessors(device) // max(1, token_blocks))
    sizes = (*side[:-2], branches, len(branches), summed, tiles.tokens, tiles.features, tiles.stages)
    return Grid(token_blocks * per_block, (tokens, span, per_block), (keep, least_kept, *sizes), tiles)


@triton.jit(do_not_specialize=["token_keys", "tokens", "span", "per_block"])
def _widen(
    thin: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    wide: tl.tensor,
    token_keys: tl.tensor,
    column_keys: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    per_block: tl.tensor,
    KEEP: tl.constexpr,
    LEAST_KEPT: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    FEATURE_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    BRANCHES: tl.constexpr,
    BRANCH_COUNT: tl.constexpr,
    SUMMED: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    block = tl.program_id(0) // per_block
    own, factor, feature, count, place = find_branch(tl.program_id(0) % per_block, span, BRANCHES, BRANCH_COUNT)
    first, left = block.to(tl.int64) * TOKENS, tokens - block * TOKENS
    wide, rows, ranks = wide + first * WIDTH + feature, tl.arange(0, TOKENS), tl.arange(0, RANK_BLOCK)
    if token_keys is not None:
        row_keys = tl.load(token_keys + first + rows, rows < left)
    held = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(SUMMED):
        held += (load_tile(thin + first * HIDDEN + own + index * RANK, rows, ranks, left, RANK, HIDDEN),)
    # Naming the stages here also fetches ahead what no matmul takes.
    for start in tl.range(place * FEATURES, count, (count + span - 1) // span * FEATURES, num_stages=STAGES):
        features = start + tl.arange(0, FEATURES)
        at, inside = tile(wide, rows, features, left, count, WIDTH)
        total = tl.zeros([TOKENS, FEATURES], tl.float32)
        for index in tl.static_range(SUMMED):
            own_factors = factors + factor + index * RANK * RANK_STRIDE
            weights = load_tile(own_factors, ranks, features, RANK, count, RANK_STRIDE, FEATURE_STRIDE)
            update = tl.dot(held[index], weights)
            if token_keys is None:
                total = update
            else:
                keys = tl.load(column_keys + index * WIDTH + features, features < count)
                stays = kept(row_keys[:, None], keys[None, :], LEAST_KEPT)
                total = tl.where(stays, total + update if index else update, total)
        if bias is not None:
            total += tl.load(bias + feature + features, features < count)[None, :]
        if KEEP:
            total += tl.load(at, inside)
        tl.store(at, total, inside)
