"""RoPE, after the norms of query and key if the model has them. A program takes all heads of one token."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, power_of_two, warps_for


def rotate(qkv: Tensor, query_heads: int, norms: Sequence[Tensor], epsilon: float, cos: Tensor, sin: Tensor) -> Tensor:
    tokens, heads, size = qkv.shape
    key_heads = (heads - query_heads) // 2
    output = qkv.new_empty(tokens, heads - key_heads, size) if norms else qkv[:, :-key_heads]
    tensors = (qkv, output, *(norms or (None, None)), cos, sin)
    constants = (epsilon, (heads - key_heads if norms else heads) * size, *_sizes(query_heads, key_heads, size))
    launch(_forward, tokens, tensors, (), constants, warps_for(query_heads * size))
    return output


def rotate_backward(
    qkv: Tensor, grads: Sequence[Tensor], norms: Sequence[Tensor], epsilon: float, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    (tokens, query_heads, size), key_heads = grads[0].shape, grads[1].shape[1]
    result = torch.empty_like(qkv)
    parts = qkv.new_empty(tokens, 2, size, dtype=torch.float32) if norms else None
    tensors = (qkv, *(grad.contiguous() for grad in grads), result, parts, *(norms or (None, None)), cos, sin)
    constants = (epsilon, *_sizes(query_heads, key_heads, size))
    launch(_backward, tokens, tensors, (), constants, warps_for(query_heads * size))
    return result, () if parts is None else parts.sum(0).unbind()


def _sizes(query_heads: int, key_heads: int, size: int) -> tuple[int, ...]:
    counts = (query_heads, key_heads, size // 2)
    return *counts, *map(power_of_two, counts)


@triton.jit
def _halves(at: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _head_mean(values: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """`values` are the sums of both halves."""
    return tl.sum(values, 1, keep_dims=True) / (2 * HALF)


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    channels: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    heads = tl.arange(0, HEAD_BLOCK)[:, None]
    at, inside = heads * (2 * HALF) + channels, (heads < HEADS) & (channels < HALF)
    first, second = _halves(source + at, inside, HALF)
    if norm is not None:
        first_gain, second_gain = _halves(norm + channels, channels < HALF, HALF)
        factor = tl.rsqrt(_head_mean(first * first + second * second, HALF) + EPSILON)
        first, second = first * factor * first_gain, second * factor * second_gain
    tl.debug_barrier()  # the target may be the source, and several threads may read one value
    tl.store(target + at, first * cos - second * sin, inside)
    tl.store(target + at + HALF, second * cos + first * sin, inside)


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
    HALF: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_BLOCK)[None, :]
    cos = tl.load(cosines + token * HALF + channels, channels < HALF, 0.0)
    sin = tl.load(sines + token * HALF + channels, channels < HALF, 0.0)
    source, target = qkv + token * ((QUERIES + 2 * KEYS) * 2 * HALF), output + token * OUTPUT_STRIDE
    _rotate_heads(source, target, query_norm, cos, sin, channels, EPSILON, QUERIES, HALF, QUERY_BLOCK)
    source, target = source + QUERIES * 2 * HALF, target + QUERIES * 2 * HALF
    _rotate_heads(source, target, key_norm, cos, sin, channels, EPSILON, KEYS, HALF, KEY_BLOCK)


@triton.jit
def _back_through_heads(
    source: tl.tensor,
    grad: tl.tensor,
    target: tl.tensor,
    norm: tl.tensor,
    norm_grad_parts: tl.tensor,
    part: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    channels: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    heads = tl.arange(0, HEAD_BLOCK)[:, None]
    at, inside = heads * (2 * HALF) + channels, (heads < HEADS) & (channels < HALF)
    first_grad, second_grad = _halves(grad + tl.program_id(0).to(tl.int64) * (HEADS * 2 * HALF) + at, inside, HALF)
    first_grad, second_grad = first_grad * cos + second_grad * sin, second_grad * cos - first_grad * sin
    if norm is not None:
        first, second = _halves(source + at, inside, HALF)
        factor = tl.rsqrt(_head_mean(first * first + second * second, HALF) + EPSILON)
        first, second = first * factor, second * factor
        norm_grad = norm_grad_parts + part * (2 * HALF) + channels
        tl.store(norm_grad, tl.sum(first_grad * first, 0, keep_dims=True), channels < HALF)
        tl.store(norm_grad + HALF, tl.sum(second_grad * second, 0, keep_dims=True), channels < HALF)
        first_gain, second_gain = _halves(norm + channels, channels < HALF, HALF)
        first_grad, second_grad = first_grad * first_gain, second_grad * second_gain
        along = _head_mean(first_grad * first + second_grad * second, HALF)
        first_grad, second_grad = (first_grad - first * along) * factor, (second_grad - second * along) * factor
    tl.store(target + at, first_grad, inside)
    tl.store(target + at + HALF, second_grad, inside)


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
    HALF: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_BLOCK)[None, :]
    cos = tl.load(cosines + token * HALF + channels, channels < HALF, 0.0)
    sin = tl.load(sines + token * HALF + channels, channels < HALF, 0.0)
    at, part = token * ((QUERIES + 2 * KEYS) * 2 * HALF), 2 * token
    old, new = qkv + at, result + at
    _back_through_heads(
        old, query_grad, new, query_norm, parts, part, cos, sin, channels, EPSILON, QUERIES, HALF, QUERY_BLOCK
    )
    old, new, part = old + QUERIES * 2 * HALF, new + QUERIES * 2 * HALF, part + 1
    _back_through_heads(old, key_grad, new, key_norm, parts, part, cos, sin, channels, EPSILON, KEYS, HALF, KEY_BLOCK)
    values = tl.arange(0, KEY_BLOCK * 2 * HALF_BLOCK)
    inside = values < KEYS * 2 * HALF
    passing = tl.load(value_grad + token * (KEYS * 2 * HALF) + values, inside)
    tl.store(new + KEYS * 2 * HALF + values, passing, inside)
