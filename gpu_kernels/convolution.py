"""DeltaNet's convolution, SiLU and L2 norm.

A program takes as many channels as a key's head has, and slides its window along a run of tokens. The window stays in
registers, so that each pass reads a value once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch, power_of_two

TOKENS = 8  # that are loaded at once
RUN = 64  # tokens that a program goes through
WARP_CHANNELS = 128


def convolve(qkv: Tensor, taps: Tensor, places: Tensor, key_heads: int, key_size: int, epsilon: float) -> Tensor:
    mixed = qkv.new_empty(qkv.shape)
    _launch(_convolve, RUN, (qkv, taps, places, mixed), key_heads, key_size, epsilon)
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
    """`qkv_grad` has the strides of `qkv`."""
    own = RUN - (taps.shape[2] - 1)  # a token's gradient is whole once the window has left it
    parts = taps.new_empty(blocks(len(qkv), own), *taps.shape, dtype=torch.float32)
    _launch(_convolve_back, own, (qkv, taps, places, mixed_grad, qkv_grad, parts), key_heads, key_size, epsilon)
    return parts.sum(0)


def _launch(kernel: object, own: int, tensors: tuple[Tensor, ...], heads: int, size: int, epsilon: float) -> None:
    """Each run begins `own` tokens after the one before."""
    (tokens, channels), width, block = tensors[0].shape, tensors[1].shape[2], power_of_two(size)
    constants = (epsilon, heads, tensors[0].stride(0), channels, width, size, block, TOKENS, RUN)
    programs = blocks(tokens, own) * blocks(channels, size)
    launch(kernel, programs, tensors, (tokens,), constants, blocks(block, WARP_CHANNELS))


@triton.jit
def _place(
    taps: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's run and head, that head's channels, which of them exist, and their taps from the latest back."""
    HEADS: tl.constexpr = (CHANNELS + SIZE - 1) // SIZE
    head, within = tl.program_id(0) % HEADS, tl.arange(0, BLOCK)
    channels = head * SIZE + within
    exist = (within < SIZE) & (channels < CHANNELS)
    own_taps: tl.tuple = ()
    for back in tl.static_range(WIDTH):
        own_taps += (tl.load(taps + channels * WIDTH + (WIDTH - 1 - back), exist, 0.0).to(tl.float32),)
    return (tl.program_id(0) // HEADS).to(tl.int64), head, channels, exist, own_taps


@triton.jit
def _load_tokens(at: tl.tensor, left: tl.tensor, STRIDE: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """Zeros where no token is `left`."""
    loaded: tl.tuple = ()
    for token in tl.static_range(COUNT):
        loaded += (tl.load(at + token * STRIDE, token < left, 0),)
    return loaded


@triton.jit
def _window_before(at: tl.tensor, place: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    window: tl.tuple = ()
    for back in tl.static_range(1, WIDTH + 1):
        window += (tl.load(at - back * STRIDE, place >= back, 0.0).to(tl.float32),)
    return window


@triton.jit
def _slide(
    window: tl.tuple, value: tl.tensor, place: tl.tensor, taps: tl.tuple, WIDTH: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """What each tap sees at the next token, and the sum."""
    seen: tl.tuple = (value.to(tl.float32),)
    total = seen[0] * taps[0]
    for back in tl.static_range(1, WIDTH):
        seen += (tl.where(place > 0, window[back - 1], 0.0),)
        total += seen[back] * taps[back]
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
    first, scale = run * RUN, tl.where(head < KEY_HEADS, SIZE**-0.5, 1.0)
    window = _window_before(qkv + first * STRIDE + channels, tl.where(exist, tl.load(places + first), 0), STRIDE, WIDTH)
    count = tl.minimum(tokens - first, RUN).to(tl.int32)
    for done in range(0, count, TOKENS):
        row, left = first + done, tl.where(exist, count - done, 0)
        own_places = _load_tokens(places + row, count - done, 1, TOKENS)
        values = _load_tokens(qkv + row * STRIDE + channels, left, STRIDE, TOKENS)
        for token in tl.static_range(TOKENS):
            window, total = _slide(window, values[token], own_places[token], own_taps, WIDTH)
            result = total * tl.sigmoid(total)
            if head < 2 * KEY_HEADS:
                result *= tl.rsqrt(tl.sum(result * result) + EPSILON) * scale
            tl.store(mixed + row * CHANNELS + channels + token * CHANNELS, result, token < left)


@triton.jit(do_not_specialize=["tokens"])
def _convolve_back(
    qkv: tl.tensor,
    taps: tl.tensor,
    places: tl.tensor,
    mixed_grad: tl.tensor,
    qkv_grad: tl.tensor,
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
    LAG: tl.constexpr = WIDTH - 1
    run, head, channels, exist, own_taps = _place(taps, CHANNELS, WIDTH, SIZE, BLOCK)
    first, scale = run * (RUN - LAG), tl.where(head < KEY_HEADS, SIZE**-0.5, 1.0)
    window = _window_before(qkv + first * STRIDE + channels, tl.where(exist, tl.load(places + first), 0), STRIDE, WIDTH)
    count = tl.minimum(tokens - first, RUN).to(tl.int32)
    own = tl.minimum(count, RUN - LAG)
    tap_grads = (tl.zeros([BLOCK], tl.float32),) * WIDTH
    window_grads = tap_grads
    for done in range(0, own + LAG, TOKENS):
        row, left = first + done, tl.where(exist, count - done, 0)
        own_places = _load_tokens(places + row, count - done, 1, TOKENS)
        values = _load_tokens(qkv + row * STRIDE + channels, left, STRIDE, TOKENS)
        gradients = _load_tokens(mixed_grad + row * CHANNELS + channels, left, CHANNELS, TOKENS)
        for token in tl.static_range(TOKENS):
            window, total = _slide(window, values[token], own_places[token], own_taps, WIDTH)
            gradient, sigmoid = gradients[token].to(tl.float32), tl.sigmoid(total)
            result = total * sigmoid
            if head < 2 * KEY_HEADS:
                factor = tl.rsqrt(tl.sum(result * result) + EPSILON)
                gradient = (gradient - result * (tl.sum(gradient * result) * factor * factor)) * (factor * scale)
            gradient *= sigmoid + result * (1 - sigmoid)
            counted = tl.where(done + token < own, gradient, 0.0)
            new_tap_grads: tl.tuple = (tap_grads[0] + counted * window[0],)
            new_window_grads: tl.tuple = (gradient * own_taps[0],)
            for back in tl.static_range(1, WIDTH):
                new_tap_grads += (tap_grads[back] + counted * window[back],)
                reaching = tl.where(own_places[token] >= back, gradient, 0.0)
                new_window_grads += (window_grads[back - 1] + reaching * own_taps[back],)
            tap_grads, window_grads, leaving = new_tap_grads, new_window_grads, tl.where(exist, done + token - LAG, -1)
            target = qkv_grad + row * STRIDE + channels + (token - LAG) * STRIDE
            tl.store(target, window_grads[LAG], (leaving >= 0) & (leaving < own))
    for back in tl.static_range(WIDTH):
        tl.store(parts + (run * CHANNELS + channels) * WIDTH + (LAG - back), tap_grads[back], exist)
