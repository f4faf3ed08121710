"""DeltaNet's convolution, SiLU and L2 norm. A program takes as many channels as a key's head has."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch, power_of_two

TOKENS = 8  # at once
RUN = 128  # tokens of a program
WARPS = 4


def convolve(qkv: Tensor, taps: Tensor, places: Tensor, key_heads: int, key_size: int, epsilon: float) -> Tensor:
    (tokens, channels), mixed = qkv.shape, qkv.new_empty(qkv.shape)
    programs, sizes = blocks(tokens, RUN) * blocks(channels, key_size), _sizes(qkv, taps, key_size)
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
        (epsilon, key_heads, *_sizes(qkv, taps, key_size)),
    )
    launch(_back_to_sums, runs * heads, tensors, (tokens,), constants, WARPS)
    programs, sizes = runs * heads, _sizes(qkv_grad, taps, key_size)
    launch(_back_to_inputs, programs, (sum_grad, taps, places, qkv_grad), (tokens,), sizes, WARPS)
    return parts.sum(0)


def _sizes(strided: Tensor, taps: Tensor, key_size: int) -> tuple[int, ...]:
    return strided.stride(0), taps.shape[0], taps.shape[2], key_size, power_of_two(key_size), TOKENS, RUN


@triton.jit
def _place(
    taps: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's run and head, that head's channels, which of them exist, and their taps from the latest back."""
    HEADS: tl.constexpr = (CHANNELS + SIZE - 1) // SIZE
    head, within = tl.program_id(0) % HEADS, tl.arange(0, BLOCK)[None, :]
    channels = head * SIZE + within
    exist = (within < SIZE) & (channels < CHANNELS)
    own_taps: tl.tuple = ()
    for back in tl.static_range(WIDTH):
        own_taps += (tl.load(taps + channels * WIDTH + (WIDTH - 1 - back), exist, 0.0).to(tl.float32),)
    return (tl.program_id(0) // HEADS).to(tl.int64), head, channels, exist, own_taps


@triton.jit
def _window(
    at: tl.tensor, place: tl.tensor, exist: tl.tensor, taps: tl.tuple, STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """What each tap sees, and the sum."""
    seen: tl.tuple = ()
    total = tl.zeros(at.shape, tl.float32)
    for back in tl.static_range(WIDTH):
        seen += (tl.load(at - back * STRIDE, (place >= back) & exist, 0.0),)
        total += seen[back].to(tl.float32) * taps[back]
    return seen, total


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
    RUN: tl.constexpr,
) -> None:
    run, head, channels, exist, own_taps = _place(taps, CHANNELS, WIDTH, SIZE, BLOCK)
    for first in range(0, RUN, TOKENS):
        rows = run * RUN + first + tl.arange(0, TOKENS)[:, None]
        place = tl.load(places + rows, rows < tokens, -1)
        total = _window(qkv + rows * STRIDE + channels, place, exist, own_taps, STRIDE, WIDTH)[1]
        result = total * tl.sigmoid(total)
        if head < 2 * KEY_HEADS:
            factor = tl.rsqrt(tl.sum(result * result, 1, keep_dims=True) + EPSILON)
            result *= factor * tl.where(head < KEY_HEADS, SIZE**-0.5, 1.0)
        tl.store(mixed + rows * CHANNELS + channels, result, (place >= 0) & exist)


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
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    run, head, channels, exist, own_taps = _place(taps, CHANNELS, WIDTH, SIZE, BLOCK)
    tap_grads = (tl.zeros([TOKENS, BLOCK], tl.float32),) * WIDTH
    for first in range(0, RUN, TOKENS):
        rows = run * RUN + first + tl.arange(0, TOKENS)[:, None]
        at, place = rows * CHANNELS + channels, tl.load(places + rows, rows < tokens, -1)
        gradient = tl.load(mixed_grad + at, (place >= 0) & exist, 0.0).to(tl.float32)
        seen, total = _window(qkv + rows * STRIDE + channels, place, exist, own_taps, STRIDE, WIDTH)
        sigmoid = tl.sigmoid(total)
        result = total * sigmoid
        if head < 2 * KEY_HEADS:
            factor = tl.rsqrt(tl.sum(result * result, 1, keep_dims=True) + EPSILON)
            along = tl.sum(gradient * result, 1, keep_dims=True) * factor * factor
            gradient = (gradient - result * along) * (factor * tl.where(head < KEY_HEADS, SIZE**-0.5, 1.0))
        gradient *= sigmoid + result * (1 - sigmoid)
        tl.store(sum_grad + at, gradient, (place >= 0) & exist)
        summed: tl.tuple = ()
        for back in tl.static_range(WIDTH):
            summed += (tap_grads[back] + gradient * seen[back].to(tl.float32),)
        tap_grads = summed
    for back in tl.static_range(WIDTH):
        target = parts + (run * CHANNELS + channels) * WIDTH + (WIDTH - 1 - back)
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
    RUN: tl.constexpr,
) -> None:
    run, _, channels, exist, own_taps = _place(taps, CHANNELS, WIDTH, SIZE, BLOCK)
    for first in range(0, RUN, TOKENS):
        rows, total = run * RUN + first + tl.arange(0, TOKENS)[:, None], tl.zeros([TOKENS, BLOCK], tl.float32)
        for ahead in tl.static_range(WIDTH):
            sees = tl.load(places + rows + ahead, rows + ahead < tokens, -1) >= ahead
            total += (
                tl.load(sum_grad + (rows + ahead) * CHANNELS + channels, sees & exist, 0.0).to(tl.float32)
                * own_taps[ahead]
            )
        tl.store(qkv_grad + rows * STRIDE + channels, total, (rows < tokens) & exist)
