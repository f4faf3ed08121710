"""RoPE, after the norms of query and key if the model has them. A program takes all heads of one token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, power_of_two, warps_for


class Sizes(NamedTuple):
    queries: int
    keys: int
    query_step: int  # in heads: 2 if a gate follows each
    half: int  # of a head
    angles: int
    query_block: int
    key_block: int
    half_block: int

    @classmethod
    def of(cls, qkv: Tensor, queries: int, keys: int, cos: Tensor) -> "Sizes":
        _, heads, size = qkv.shape
        blocks = map(power_of_two, (queries, keys, size // 2))
        return cls(queries, keys, (heads - 2 * keys) // queries, size // 2, cos.shape[-1], *blocks)


def rotate(
    qkv: Tensor, query_heads: int, key_heads: int, norms: Sequence[Tensor], epsilon: float, cos: Tensor, sin: Tensor
) -> Tensor:
    tokens, _, size = qkv.shape
    output = qkv.new_empty(tokens, query_heads + key_heads, size) if norms else qkv[:, :-key_heads]
    tensors = (qkv, output, *(norms or (None, None)), cos, sin)
    constants = (epsilon, output.stride(0), *Sizes.of(qkv, query_heads, key_heads, cos))
    launch(_forward, tokens, tensors, (), constants, warps_for(query_heads * size))
    return output


def rotate_backward(
    qkv: Tensor,
    grads: Sequence[Tensor],
    qkv_grad: Tensor,
    norms: Sequence[Tensor],
    epsilon: float,
    cos: Tensor,
    sin: Tensor,
) -> Sequence[Tensor]:
    (tokens, query_heads, size), key_heads = grads[0].shape, grads[1].shape[1]
    parts = qkv.new_empty(tokens, 2, size, dtype=torch.float32) if norms else None
    tensors = (qkv, *(grad.contiguous() for grad in grads), qkv_grad, parts, *(norms or (None, None)), cos, sin)
    constants = (epsilon, *Sizes.of(qkv, query_heads, key_heads, cos))
    launch(_backward, tokens, tensors, (), constants, warps_for(query_heads * size))
    return () if parts is None else parts.sum(0).unbind()


@triton.jit
def _pairs(
    cosines: tl.tensor, sines: tl.tensor, HALF: tl.constexpr, ANGLES: tl.constexpr, HALF_BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The two channels of each pair, whether it exists, and its angle. Those that do not turn pair up with angle 0."""
    pairs, at = tl.arange(0, HALF_BLOCK)[None, :], tl.program_id(0).to(tl.int64) * ANGLES
    turns, first, second = pairs < ANGLES, pairs, pairs + HALF
    if ANGLES < HALF:
        first, second = pairs + tl.where(turns, 0, ANGLES), pairs + tl.where(turns, ANGLES, HALF)
        RUN: tl.constexpr = (ANGLES | HALF) & -(ANGLES | HALF)  # or some versions of Triton load each value alone
        first = tl.max_contiguous(tl.multiple_of(first, (1, RUN)), (1, RUN))
        second = tl.max_contiguous(tl.multiple_of(second, (1, RUN)), (1, RUN))
    return (
        first,
        second,
        pairs < HALF,
        tl.load(cosines + at + pairs, turns, 1.0),
        tl.load(sines + at + pairs, turns, 0.0),
    )


@triton.jit
def _halves(at: tl.tensor, pairs: tl.tuple, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(at + pairs[0], inside, 0.0).to(tl.float32), tl.load(at + pairs[1], inside, 0.0).to(tl.float32)


@triton.jit
def _head_mean(values: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """`values` are the sums of both halves."""
    return tl.sum(values, 1, keep_dims=True) / (2 * HALF)


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    norm: tl.tensor,
    pairs: tl.tuple,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    STEP: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    first_at, second_at, exists, cos, sin = pairs
    heads = tl.arange(0, HEAD_BLOCK)[:, None]
    at, inside = heads * (2 * HALF), (heads < HEADS) & exists
    first, second = _halves(source + at * STEP, pairs, inside)
    if norm is not None:
        first_gain, second_gain = _halves(norm, pairs, exists)
        factor = tl.rsqrt(_head_mean(first * first + second * second, HALF) + EPSILON)
        first, second = first * factor * first_gain, second * factor * second_gain
    tl.debug_barrier()  # the target may be the source, and several threads may read one value
    tl.store(target + at + first_at, first * cos - second * sin, inside)
    tl.store(target + at + second_at, second * cos + first * sin, inside)


@triton.jit
def _forward(
    qkv: tl.tensor,
    output: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    EPSILON: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    STEP: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    token, pairs = tl.program_id(0).to(tl.int64), _pairs(cosines, sines, HALF, ANGLES, HALF_BLOCK)
    source, target = qkv + token * ((QUERIES * STEP + 2 * KEYS) * 2 * HALF), output + token * OUTPUT_STRIDE
    _rotate_heads(source, target, query_norm, pairs, EPSILON, QUERIES, STEP, HALF, QUERY_BLOCK)
    source, target = source + QUERIES * STEP * 2 * HALF, target + QUERIES * 2 * HALF
    _rotate_heads(source, target, key_norm, pairs, EPSILON, KEYS, 1, HALF, KEY_BLOCK)


@triton.jit
def _back_through_heads(
    source: tl.tensor,
    grad: tl.tensor,
    target: tl.tensor,
    norm: tl.tensor,
    norm_grad_parts: tl.tensor,
    part: tl.tensor,
    pairs: tl.tuple,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    STEP: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    first_at, second_at, exists, cos, sin = pairs
    heads = tl.arange(0, HEAD_BLOCK)[:, None]
    at, inside = heads * (2 * HALF), (heads < HEADS) & exists
    first_grad, second_grad = _halves(grad + tl.program_id(0).to(tl.int64) * (HEADS * 2 * HALF) + at, pairs, inside)
    first_grad, second_grad = first_grad * cos + second_grad * sin, second_grad * cos - first_grad * sin
    if norm is not None:
        first, second = _halves(source + at * STEP, pairs, inside)
        factor = tl.rsqrt(_head_mean(first * first + second * second, HALF) + EPSILON)
        first, second = first * factor, second * factor
        norm_grad = norm_grad_parts + part * (2 * HALF)
        tl.store(norm_grad + first_at, tl.sum(first_grad * first, 0, keep_dims=True), exists)
        tl.store(norm_grad + second_at, tl.sum(second_grad * second, 0, keep_dims=True), exists)
        first_gain, second_gain = _halves(norm, pairs, exists)
        first_grad, second_grad = first_grad * first_gain, second_grad * second_gain
        along = _head_mean(first_grad * first + second_grad * second, HALF)
        first_grad, second_grad = (first_grad - first * along) * factor, (second_grad - second * along) * factor
    tl.store(target + at * STEP + first_at, first_grad, inside)
    tl.store(target + at * STEP + second_at, second_grad, inside)


@triton.jit
def _backward(
    qkv: tl.tensor,
    query_grad: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    result: tl.tensor,
    parts: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    EPSILON: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    STEP: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    token, pairs = tl.program_id(0).to(tl.int64), _pairs(cosines, sines, HALF, ANGLES, HALF_BLOCK)
    at, part = token * ((QUERIES * STEP + 2 * KEYS) * 2 * HALF), 2 * token
    old, new = qkv + at, result + at
    _back_through_heads(old, query_grad, new, query_norm, parts, part, pairs, EPSILON, QUERIES, STEP, HALF, QUERY_BLOCK)
    old, new = old + QUERIES * STEP * 2 * HALF, new + QUERIES * STEP * 2 * HALF
    _back_through_heads(old, key_grad, new, key_norm, parts, part + 1, pairs, EPSILON, KEYS, 1, HALF, KEY_BLOCK)
    values = tl.arange(0, KEY_BLOCK * 2 * HALF_BLOCK)
    inside = values < KEYS * 2 * HALF
    passing = tl.load(value_grad + token * (KEYS * 2 * HALF) + values, inside)
    tl.store(new + KEYS * 2 * HALF + values, passing, inside)
