"""The gradients of `down` and of `up`, in one launch."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..dropout import kept
from ..launch import multiprocessors
from .sides import Masks, Side, find_branch, load_tile, program_count, tile
from .sums import SharedSums, store_sum, terms_at_once
from .tiles import Grid, tiles_for

LEAST_TOKENS = 512  # with fewer a program, adding the terms takes longer than sharing saves


def add_gradients(
    tensors: Sequence[Tensor], inputs: Side, outputs: Side, masks: Masks, keep: bool, sums: SharedSums
) -> None:
    """`tensors` are the kernel's first six."""
    grid = _grid(tensors[0].device, tensors[0].shape[0], inputs, outputs, masks.least_kept, keep)
    grid.launch(_weight_gradients, *tensors, masks.token_keys, masks.column_keys, *sums.buffers(grid))


@functools.lru_cache
def _grid(device: torch.device, tokens: int, inputs: Side, outputs: Side, least_kept: int | None, keep: bool) -> Grid:
    tiles = tiles_for(device, "gradients", inputs.rank_block)
    input_blocks, size = program_count(inputs.branches, tiles.features), tiles.features * inputs.rank_block
    all_blocks = input_blocks + program_count(outputs.branches, tiles.features)
    parts = max(1, min(tiles.load * multiprocessors(device) // all_blocks, tokens // LEAST_TOKENS))
    sides = (inputs.width, inputs.rank, inputs.rank_block, inputs.branches, inputs.branch_count, *outputs)
    sizes = (input_blocks, tiles.tokens, tiles.features, size, terms_at_once(size, tiles.warps))
    counts, constants = (tokens, parts, int(keep)), (least_kept, *sides, *sizes)
    return Grid(all_blocks * parts, counts, constants, tiles, size if parts > 1 else 0)


@triton.jit(do_not_specialize=["token_keys", "tokens", "parts", "keep"])
def _weight_gradients(
    inputs: tl.tensor,
    hidden_grad: tl.tensor,
    down_grad: tl.tensor,
    output_grad: tl.tensor,
    hidden: tl.tensor,
    up_grad: tl.tensor,
    token_keys: tl.tensor,
    column_keys: tl.tensor,
    terms: tl.tensor,
    arrivals: tl.tensor,
    tokens: tl.tensor,
    parts: tl.tensor,
    keep: tl.tensor,
    LEAST_KEPT: tl.constexpr,
    INPUTS: tl.constexpr,
    INPUT_RANK: tl.constexpr,
    INPUT_RANK_BLOCK: tl.constexpr,
    INPUT_BRANCHES: tl.constexpr,
    INPUT_BRANCH_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    FEATURE_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    BRANCHES: tl.constexpr,
    BRANCH_COUNT: tl.constexpr,
    INPUT_BLOCKS: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """The blocks of the inputs go first, as hashing makes them the slower."""
    block = tl.program_id(0) // parts
    # fmt: off
    if block < INPUT_BLOCKS:
        _sum_over_tokens(
            inputs, hidden_grad, down_grad, token_keys, column_keys, terms, arrivals, block, tokens, parts, keep,
            LEAST_KEPT, TOKENS, FEATURES, SIZE, AT_ONCE,
            INPUTS, HIDDEN, INPUT_RANK, INPUT_RANK_BLOCK, 1, INPUTS, INPUT_BRANCHES, INPUT_BRANCH_COUNT,
        )
    else:
        _sum_over_tokens(
            output_grad, hidden, up_grad, None, None, terms, arrivals, block - INPUT_BLOCKS, tokens, parts, keep,
            LEAST_KEPT, TOKENS, FEATURES, SIZE, AT_ONCE,
            WIDTH, HIDDEN, RANK, RANK_BLOCK, FEATURE_STRIDE, RANK_STRIDE, BRANCHES, BRANCH_COUNT,
        )
    # fmt: on


@triton.jit
def _sum_over_tokens(
    wide: tl.tensor,
    thin: tl.tensor,
    grad: tl.tensor,
    token_keys: tl.tensor,
    column_keys: tl.tensor,
    terms: tl.tensor,
    arrivals: tl.tensor,
    block: tl.tensor,
    tokens: tl.tensor,
    parts: tl.tensor,
    keep: tl.tensor,
    LEAST_KEPT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    FEATURE_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    BRANCHES: tl.constexpr,
    BRANCH_COUNT: tl.constexpr,
) -> None:
    """This program's part of one block of the rows of `wide.T @ thin`."""
    own, factor, feature, count, place = find_branch(block, FEATURES, BRANCHES, BRANCH_COUNT)
    features, part = place * FEATURES + tl.arange(0, FEATURES), tl.program_id(0) % parts
    rows, ranks = tl.arange(0, TOKENS), tl.arange(0, RANK_BLOCK)
    if token_keys is not None:
        keys = tl.load(column_keys + own // RANK * WIDTH + features, features < count)
    total = tl.zeros([FEATURES, RANK_BLOCK], tl.float32)
    # If the loop might not run at all, ptxas makes Hopper's matmuls wait for each other.
    end = tl.maximum(tokens, part * TOKENS + 1)
    tl.assume(part * TOKENS < end)
    for start in range(part * TOKENS, end, parts * TOKENS):
        first, left = tl.cast(start, tl.int64), tokens - start
        # Loaded transposed: after `tl.trans`, masking would cost a further trip through shared memory.
        values = load_tile(wide + first * WIDTH + feature, features, rows, count, left, 1, WIDTH)
        if token_keys is not None:
            row_keys = tl.load(token_keys + first + rows, rows < left)
            values = tl.where(kept(row_keys[None, :], keys[:, None], LEAST_KEPT), values, 0.0)
        total = tl.dot(values, load_tile(thin + first * HIDDEN + own, rows, ranks, left, RANK, HIDDEN), total)
    at, inside = tile(grad + factor, features, ranks, count, RANK, FEATURE_STRIDE, RANK_STRIDE)
    store_sum(total, at, inside, keep, terms, arrivals, tl.program_id(0) - part, parts, SIZE, AT_ONCE)
