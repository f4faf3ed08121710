"""DeltaNet's convolution, SiLU and L2 norm. A program takes as many channels as a key's head has."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch, power_of_two

TOKENS = 16  # at once
RUN = 128  # tokens over which a program sums the gradient of the taps
WARPS = 4


def convolve(qkv: Tensor, taps: Tensor, places: Tensor, key_heads: int, key_size: int, epsilon: float) -> Tensor:
    (tokens, channels), mixed = qkv.shape, qkv.new_empty(qkv.shape)
    programs, sizes = blocks(tokens, TOKENS) * blocks(channels, key_size), _sizes(qkv, taps, key_size)
    launch(_convolve, programs, (qkv, taps, places, mixed), (tokens,), (epsilon, key_heads, *sizes), WARPS)
    return mixed


def convolve_backward(
    qkv: Tensor,
    taps: Tensor,
    places: Tensor,
    key_heads: int,
    key_size: int,
    epsilon: float,
    mixed_grad: Tensor,
    qkv_grad: Tensor,
) -> Tensor:
    (tokens, channels), sum_grad = qkv.shape, torch.empty_like(mixed_grad)
    runs, heads = blocks(tokens, RUN), blocks(channels, key_size)
    parts = taps.new_empty(runs, *taps.shape, dtype=torch.float32)
    tensors, constants = (
        (qkv, taps, places, mixed_grad, sum_grad, parts),
        (epsilon, key_heads, RUN, *_sizes(qkv, taps, key_size)),
    )
    launch(_back_to_sums, runs * heads, tensors, (tokens,), constants, WARPS)
    programs, sizes = blocks(tokens, TOKENS) * heads, _sizes(qkv_grad, taps, key_size)
    launch(_back_to_inputs, programs, (sum_grad, taps, places, qkv_grad), (tokens,), sizes, WARPS)
    return parts.sum(0)


def _sizes(strided: Tensor, taps: Tensor, key_size: int) -> tuple[int, ...]:
    return strided.stride(0), taps.shape[0], taps.shape[2], key_size, power_of_two(key_size), TOKENS


@triton.jit
def _place(CHANNELS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's part of the tokens, its head, that head's channels, and which of them exist."""
    HEADS: tl.constexpr = (CHANNELS + SIZE - 1) // SIZE
    head, within = tl.program_id(0) % HEADS, tl.arange(0, BLOCK)[None, :]
    channels = head * SIZE + within
    return tl.program_id(0) // HEADS, head, channels, (within < SIZE) & (channels < CHANNELS)


@triton.jit
def _tap(taps: tl.tensor, channels: tl.tensor, exist: tl.tensor, BACK: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(taps + channels * WIDTH + (WIDTH - 1 - BACK), exist, 0.0).to(tl.float32)


@triton.jit
def _earlier(at: tl.tensor, place: tl.tensor, exist: tl.tensor, BACK: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.load(at - BACK * STRIDE, (place >= BACK) & exist, 0.0).to(tl.float32)


@triton.jit
def _sums(
    at: tl.tensor,
    place: tl.tensor,
    taps: tl.tensor,
    channels: tl.tensor,
    exist: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(at.shape, tl.float32)
    for back in tl.static_range(WIDTH):
        total += _earlier(at, place, exist, back, STRIDE) * _tap(taps, channels, exist, back, WIDTH)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    qkv: tl.tensor,
    taps: tl.tensor,
    places: tl.tensor,
    mixed: tl.tensor,
    tokens: tl.tensor,
    EPSILON: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    part, head, channels, exist = _place(CHANNELS, SIZE, BLOCK)
    rows = part.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    place = tl.load(places + rows, rows < tokens, -1)
    total = _sums(qkv + rows * STRIDE + channels, place, taps, channels, exist, STRIDE, WIDTH)
    result = total * tl.sigmoid(total)
    factor = tl.rsqrt(tl.sum(result * result, 1, keep_dims=True) + EPSILON) * tl.where(
        head < KEY_HEADS, SIZE**-0.5, 1.0
    )
    tl.store(
        mixed + rows * CHANNELS + channels, result * tl.where(head < 2 * KEY_HEADS, factor, 1.0), (place >= 0) & exist
    )


@triton.jit(do_not_specialize=["tokens"])
def _back_to_sums(
    qkv: tl.tensor,
    taps: tl.tensor,
    places: tl.tensor,
    mixed_grad: tl.tensor,
    sum_grad: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    EPSILON: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    RUN: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    part, head, channels, exist = _place(CHANNELS, SIZE, BLOCK)
    tap_grads = (tl.zeros([TOKENS, BLOCK], tl.float32),) * WIDTH
    for first in range(0, RUN, TOKENS):
        rows = part.to(tl.int64) * RUN + first + tl.arange(0, TOKENS)[:, None]
        at, place = qkv + rows * STRIDE + channels, tl.load(places + rows, rows < tokens, -1)
        gradient = _earlier(mixed_grad + rows * CHANNELS + channels, place, exist, 0, CHANNELS)
        total = _sums(at, place, taps, channels, exist, STRIDE, WIDTH)
        sigmoid = tl.sigmoid(total)
        result = total * sigmoid
        factor = tl.rsqrt(tl.sum(result * result, 1, keep_dims=True) + EPSILON)
        along = tl.sum(gradient * result, 1, keep_dims=True) * factor * factor
        normed_grad = (gradient - result * along) * (factor * tl.where(head < KEY_HEADS, SIZE**-0.5, 1.0))
        gradient = tl.where(head < 2 * KEY_HEADS, normed_grad, gradient) * (sigmoid + result * (1 - sigmoid))
        tl.store(sum_grad + rows * CHANNELS + channels, gradient, (place >= 0) & exist)
        summed: tl.tuple = ()
        for back in tl.static_range(WIDTH):
            summed += (tap_grads[back] + gradient * _earlier(at, place, exist, back, STRIDE),)
        tap_grads = summed
    for back in tl.static_range(WIDTH):
        target = parts + (part.to(tl.int64) * CHANNELS + channels) * WIDTH + (WIDTH - 1 - back)
        tl.store(target, tl.sum(tap_grads[back], 0, keep_dims=True), exist)


@triton.jit(do_not_specialize=["tokens"])
def _back_to_inputs(
    sum_grad: tl.tensor,
    taps: tl.tensor,
    places: tl.tensor,
    qkv_grad: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    part, _, channels, exist = _place(CHANNELS, SIZE, BLOCK)
    rows, total = part.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.zeros([TOKENS, BLOCK], tl.float32)
    for ahead in tl.static_range(WIDTH):
        sees = tl.load(places + rows + ahead, rows + ahead < tokens, -1) >= ahead
        gradient = tl.load(sum_grad + (rows + ahead) * CHANNELS + channels, sees & exist, 0.0)
        total += gradient.to(tl.float32) * _tap(taps, channels, exist, ahead, WIDTH)
    tl.store(qkv_grad + rows * STRIDE + channels, total, (rows < tokens) & exist)
