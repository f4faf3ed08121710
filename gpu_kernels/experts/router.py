"""From a router's logits to each token's experts and their weights, and back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, power_of_two

LOGITS = 2048  # for one program


def choose(logits: Tensor, count: int, normalise: bool) -> tuple[Tensor, Tensor]:
    choices, weights = logits.new_empty(len(logits), count, dtype=torch.int32), logits.new_empty(len(logits), count)
    programs, constants = _shape(logits, count, normalise)
    launch(_choose, programs, (logits, choices, weights), (len(logits),), (*constants, power_of_two(count)))
    return choices, weights


def choose_backward(
    logits: Tensor, choices: Tensor, weights: Tensor, weights_grad: Tensor, normalise: bool, logits_grad: Tensor
) -> None:
    programs, constants = _shape(logits, choices.shape[1], normalise)
    launch(_choose_back, programs, (logits, choices, weights, weights_grad, logits_grad), (len(logits),), constants)


def _shape(logits: Tensor, count: int, normalise: bool) -> tuple[int, tuple[int, ...]]:
    block = power_of_two(logits.shape[1])
    together = max(1, min(64, LOGITS // block))
    return blocks(len(logits), together), (logits.shape[1], count, normalise, together, block)


@triton.jit
def _load(
    logits: tl.tensor, count: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens as a column, the experts as a row, their logits, and the softmax's numerators."""
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    experts = tl.arange(0, BLOCK)[None, :]
    values = tl.load(logits + tl.minimum(tokens, count - 1) * EXPERTS + experts, experts < EXPERTS, -float("inf"))
    return tokens, experts, values, tl.exp(values - tl.max(values, 1, keep_dims=True))


@triton.jit(do_not_specialize=["count"])
def _choose(
    logits: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    NORMALISE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHOICES_BLOCK: tl.constexpr,
) -> None:
    tokens, experts, values, powers = _load(logits, count, EXPERTS, TOKENS, BLOCK)
    # Choices must exist and differ even after an overflow, as they become addresses.
    ranked = tl.where(values != values, float("inf"), tl.maximum(values, -3e38))
    ranked = tl.where(experts < EXPERTS, ranked, -float("inf"))
    slots = tl.arange(0, CHOICES_BLOCK)[None, :]
    chosen, shares = tl.zeros((TOKENS, CHOICES_BLOCK), tl.int32), tl.zeros((TOKENS, CHOICES_BLOCK), tl.float32)
    for slot in tl.static_range(CHOICES):
        best = tl.argmax(ranked, 1)[:, None]
        chosen = tl.where(slots == slot, best, chosen)
        shares = tl.where(slots == slot, tl.sum(tl.where(experts == best, powers, 0.0), 1, keep_dims=True), shares)
        ranked = tl.where(experts == best, -float("inf"), ranked)
    places, exists = tokens * CHOICES + slots, (tokens < count) & (slots < CHOICES)
    tl.store(choices + places, chosen, exists)
    tl.store(weights + places, shares / tl.sum(shares if NORMALISE else powers, 1, keep_dims=True), exists)


@triton.jit(do_not_specialize=["count"])
def _choose_back(
    logits: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    weights_grad: tl.tensor,
    logits_grad: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    NORMALISE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tokens, experts, _, powers = _load(logits, count, EXPERTS, TOKENS, BLOCK)
    gradient = tl.zeros((TOKENS, BLOCK), tl.float32)
    shares = gradient if NORMALISE else powers / tl.sum(powers, 1, keep_dims=True)
    for slot in tl.static_range(CHOICES):
        places = tl.minimum(tokens, count - 1) * CHOICES + slot
        is_chosen = experts == tl.load(choices + places)
        gradient = tl.where(is_chosen, tl.load(weights_grad + places), gradient)
        shares = tl.where(is_chosen, tl.load(weights + places), shares)
    gradient = shares * (gradient - tl.sum(shares * gradient, 1, keep_dims=True))
    tl.store(logits_grad + tokens * EXPERTS + experts, gradient, (tokens < count) & (experts < EXPERTS))
