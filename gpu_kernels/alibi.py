"""Causal attention with ALiBi's bias over examples laid end to end, which none of torch's kernels offers.

It follows FlashAttention: a block of queries meets the keys a block at a time, and the backward pass computes the
scores again. One kernel owns blocks of queries and another blocks of keys, so nothing is added atomically.

Scores are in units of ln 2. The bias is taken from the block's first position, which keeps it small where it counts.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = tl.constexpr(128)  # examples are cut into these, and every block size divides it
LOG2_E = tl.constexpr(math.log2(math.e))


class Blocks(NamedTuple):
    own: int  # the tokens that a program owns
    step: int  # and those that it meets at a time, which must divide the `own` of all three kernels
    warps: int
    stages: int


# For the forward pass, the queries' gradient and the keys'. Other cards may have only 99 kB of shared memory.
HOPPER = (Blocks(64, 64, 4, 3), Blocks(128, 64, 8, 3), Blocks(64, 32, 4, 3))
OTHERS = (Blocks(128, 32, 4, 3), Blocks(64, 32, 4, 2), Blocks(64, 32, 4, 2))


def tile_table(lengths: Sequence[int]) -> Tensor:
    """For each tile: its example's first token, that example's length, and its own first position."""
    tiles, start = [], 0
    for length in lengths:
        tiles += [(start, length, first) for first in range(0, length, TILE.value)]
        start += length
    return torch.tensor(tiles, dtype=torch.int32)


def forward(qkv: Tensor, tiles: Tensor, slopes: Tensor, blocks: Sequence[Blocks]) -> tuple[Tensor, Tensor]:
    """Takes `[tokens, 3 x heads, head size]`. Gives the output, and the logarithms of the softmax's divisors."""
    output = qkv.new_empty(len(qkv), len(slopes), qkv.shape[2])
    normalisers = qkv.new_empty(len(slopes), len(tiles) * TILE.value, dtype=torch.float32)
    _launch(_forward, blocks[0], tiles, slopes, qkv, output, normalisers)
    return output, normalisers


def backward(
    qkv: Tensor,
    tiles: Tensor,
    slopes: Tensor,
    blocks: Sequence[Blocks],
    output: Tensor,
    normalisers: Tensor,
    output_grad: Tensor,
) -> Tensor:
    result, baselines, output_grad = torch.empty_like(qkv), torch.empty_like(normalisers), output_grad.contiguous()
    _launch(_query_gradient, blocks[1], tiles, slopes, qkv, output, output_grad, normalisers, baselines, result)
    _launch(_key_gradient, blocks[2], tiles, slopes, qkv, output_grad, normalisers, baselines, result)
    return result


def _launch(kernel: triton.JITFunction, blocks: Blocks, tiles: Tensor, slopes: Tensor, *tensors: Tensor) -> None:
    heads, size = len(slopes), tensors[0].shape[2]
    sizes = (size**-0.5, heads * size, size, blocks.own, blocks.step)
    grid = (len(tiles) * TILE.value // blocks.own, heads)
    kernel[grid](tiles, slopes, *tensors, *sizes, num_warps=blocks.warps, num_stages=blocks.stages)


@triton.jit
def _place(tiles: tl.tensor, block: tl.tensor, OWN: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The example's first token and length, the block's first position, and the example's place in the normalisers."""
    entry = tiles + block * OWN // TILE * 3
    first = tl.multiple_of(tl.load(entry + 2) + block * OWN % TILE, OWN)
    in_normalisers = (tl.program_id(1) * tl.num_programs(0) + block) * OWN - first
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), first, in_normalisers


@triton.jit
def _rows(
    base: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """The addresses of this program's head in some tokens of an example."""
    head = base + tl.cast(first, tl.int64) * STRIDE + tl.program_id(1) * SIZE
    return head + (tl.arange(0, COUNT)[:, None] * STRIDE + tl.arange(0, SIZE)[None, :])


@triton.jit
def _load(at: tl.tensor, exists: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    return tl.load(at, exists[:, None], 0.0) if MASKED else tl.load(at)


@triton.jit
def _forward(
    tiles: tl.tensor,
    slopes: tl.tensor,
    qkv: tl.tensor,
    output: tl.tensor,
    normalisers: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    start, length, first, in_normalisers = _place(tiles, tl.num_programs(0) - 1 - tl.program_id(0), OWN)
    if first >= length:
        return
    example, slope = qkv + start * (3 * WIDTH), tl.load(slopes + tl.program_id(1)) * LOG2_E
    queries = first + tl.arange(0, OWN)
    query = _load(_rows(example, first, OWN, 3 * WIDTH, SIZE), queries < length, True)
    largest, total = tl.full([OWN], float("-inf"), tl.float32), tl.zeros([OWN], tl.float32)
    mixed = tl.zeros([OWN, SIZE], tl.float32)
    for diagonal in tl.static_range(2):
        for near in range(first * diagonal, tl.minimum(first + OWN * diagonal, length), STEP):
            keys, at = near + tl.arange(0, STEP), _rows(example + WIDTH, near, STEP, 3 * WIDTH, SIZE)
            scores = tl.dot(query, tl.trans(_load(at, keys < length, diagonal)))
            scores = scores * (SCALE * LOG2_E) + (slope * (keys - first))[None, :]
            if diagonal:
                scores = tl.where(keys[None, :] <= queries[:, None], scores, float("-inf"))
            larger = tl.maximum(largest, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - larger[:, None]), tl.exp2(largest - larger)
            value = _load(at + WIDTH, keys < length, diagonal)
            mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None])
            largest, total = larger, total * shrink + tl.sum(weights, 1)
    tl.store(normalisers + in_normalisers + queries, largest + tl.log2(total) - slope * (queries - first))
    outputs = _rows(output + start * WIDTH, first, OWN, WIDTH, SIZE)
    tl.store(outputs, mixed / total[:, None], (queries < length)[:, None])


@triton.jit
def _query_gradient(
    tiles: tl.tensor,
    slopes: tl.tensor,
    qkv: tl.tensor,
    output: tl.tensor,
    output_grad: tl.tensor,
    normalisers: tl.tensor,
    baselines: tl.tensor,
    result: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Also writes the baselines: each query's mean, under its weights, of their gradients."""
    start, length, first, in_normalisers = _place(tiles, tl.num_programs(0) - 1 - tl.program_id(0), OWN)
    if first >= length:
        return
    example, slope = qkv + start * (3 * WIDTH), tl.load(slopes + tl.program_id(1)) * LOG2_E
    queries = first + tl.arange(0, OWN)
    exists = queries < length
    query = _load(_rows(example, first, OWN, 3 * WIDTH, SIZE), exists, True)
    mixed = _load(_rows(output + start * WIDTH, first, OWN, WIDTH, SIZE), exists, True)
    mixed_grad = _load(_rows(output_grad + start * WIDTH, first, OWN, WIDTH, SIZE), exists, True)
    baseline = tl.sum(mixed.to(tl.float32) * mixed_grad.to(tl.float32), 1)
    tl.store(baselines + in_normalisers + queries, baseline)
    normaliser = tl.load(normalisers + in_normalisers + queries) + slope * (queries - first)
    query_grad = tl.zeros([OWN, SIZE], tl.float32)
    for diagonal in tl.static_range(2):
        for near in range(first * diagonal, tl.minimum(first + OWN * diagonal, length), STEP):
            keys, at = near + tl.arange(0, STEP), _rows(example + WIDTH, near, STEP, 3 * WIDTH, SIZE)
            key, value = _load(at, keys < length, diagonal), _load(at + WIDTH, keys < length, diagonal)
            scores = tl.dot(query, tl.trans(key)) * (SCALE * LOG2_E) + (slope * (keys - first))[None, :]
            weights = tl.exp2(scores - normaliser[:, None])
            if diagonal:
                weights = tl.where(keys[None, :] <= queries[:, None], weights, 0.0)
            scores_grad = weights * (tl.dot(mixed_grad, tl.trans(value)) - baseline[:, None])
            query_grad = tl.dot(scores_grad.to(key.dtype), key, query_grad)
    tl.store(_rows(result + start * (3 * WIDTH), first, OWN, 3 * WIDTH, SIZE), query_grad * SCALE, exists[:, None])


@triton.jit
def _key_gradient(
    tiles: tl.tensor,
    slopes: tl.tensor,
    qkv: tl.tensor,
    output_grad: tl.tensor,
    normalisers: tl.tensor,
    baselines: tl.tensor,
    result: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """And the values'. Here keys are rows and queries columns, so that no large result is transposed."""
    start, length, first, in_normalisers = _place(tiles, tl.program_id(0), OWN)
    if first >= length:
        return
    example, slope = qkv + start * (3 * WIDTH), tl.load(slopes + tl.program_id(1)) * LOG2_E
    keys = first + tl.arange(0, OWN)
    key = _load(_rows(example + WIDTH, first, OWN, 3 * WIDTH, SIZE), keys < length, True)
    value = _load(_rows(example + 2 * WIDTH, first, OWN, 3 * WIDTH, SIZE), keys < length, True)
    key_grad, value_grad = tl.zeros([OWN, SIZE], tl.float32), tl.zeros([OWN, SIZE], tl.float32)
    for later in tl.static_range(2):
        for near in range(first + OWN * later, length if later else tl.minimum(first + OWN, length), STEP):
            queries = near + tl.arange(0, STEP)
            exists = queries < length
            query = _load(_rows(example, near, STEP, 3 * WIDTH, SIZE), exists, True)
            mixed_grad = _load(_rows(output_grad + start * WIDTH, near, STEP, WIDTH, SIZE), exists, True)
            # These are written up to the end of a block, and queries that do not exist have no gradient.
            normaliser = tl.load(normalisers + in_normalisers + queries) + slope * (queries - first)
            scores = tl.dot(key, tl.trans(query)) * (SCALE * LOG2_E) + (slope * (keys - first))[:, None]
            weights = tl.exp2(scores - normaliser[None, :])
            if not later:
                weights = tl.where(keys[:, None] <= queries[None, :], weights, 0.0)
            value_grad = tl.dot(weights.to(value.dtype), mixed_grad, value_grad)
            baseline = tl.load(baselines + in_normalisers + queries)
            scores_grad = weights * (tl.dot(value, tl.trans(mixed_grad)) - baseline[None, :])
            key_grad = tl.dot(scores_grad.to(key.dtype), query, key_grad)
    targets = _rows(result + start * (3 * WIDTH) + WIDTH, first, OWN, 3 * WIDTH, SIZE)
    tl.store(targets, key_grad * SCALE, (keys < length)[:, None])
    tl.store(targets + WIDTH, value_grad, (keys < length)[:, None])
