"""The delta rule's forward pass."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .chunks import (
    BLOCK,
    CHUNK,
    DECAY_KINDS,
    FROM_START,
    LOG_DECAY,
    TO_END,
    Operands,
    by_token,
    carried_at,
    chunk_at,
    decays_between,
    load,
    load_decay,
    rates_of,
    scan_at,
    state_at,
    store,
    whole_decay,
)

PREPARING = (4, 1)  # warps and stages
SCANNING = (4, 2)


class Prepared(NamedTuple):
    solvers: Tensor  # T
    scores: Tensor  # P
    decays: Tensor


def forward(operands: Operands) -> tuple[Tensor, Tensor | None, Prepared]:
    mixed, controls, log_rates, step_bias, _, _, table, sizes = operands
    decays = mixed.new_empty(sizes.heads, DECAY_KINDS.value, len(mixed), dtype=torch.float32)
    prepared = Prepared(operands.new_heads(CHUNK.value), operands.new_heads(CHUNK.value), decays)
    tensors = (mixed, controls, log_rates, step_bias, table, *prepared)
    launch(_prepare, len(table) * sizes.heads, tensors, (len(mixed),), sizes, *PREPARING)
    final_state = operands.new_carried()
    return scan(operands, prepared, final_state=final_state), final_state, prepared


def scan(
    operands: Operands, prepared: Prepared, states: Tensor | None = None, final_state: Tensor | None = None
) -> Tensor:
    """Gives `O` or, if it is to fill `states` for the backward pass, `U`."""
    result = operands.new_heads(operands.sizes.value_size)
    tensors = (operands.mixed, operands.offsets, *prepared, states, result, operands.state, final_state)
    launch(_scan, operands.scans, tensors, (len(result),), operands.sizes, *SCANNING)
    return result


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Of `I + lower`: each round joins pairs of inverted blocks on the diagonal.

    No value of either matrix exceeds 1, so they can be multiplied in fp16, which has three more bits than bf16.
    """
    rows = tl.arange(0, CHUNK)
    distance = rows[:, None] ^ rows[None, :]  # its highest bit is the size of the blocks that an element joins
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        blocks, joints = inverse.to(tl.float16), tl.where(distance >> level == 1, -lower, 0.0).to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, joints).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["tokens"])
def _prepare(
    mixed: tl.tensor,
    controls: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    table: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    dtype = mixed.dtype.element_ty
    head, rows = tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    first, _, end = chunk_at(table, tl.program_id(0) // HEADS)
    queries = mixed + head // (HEADS // KEY_HEADS) * KEY
    query, key = load(queries, first, end, WIDTH, KEY), load(queries + KEY_HEADS * KEY, first, end, WIDTH, KEY)
    write, own_decay, _ = rates_of(controls, log_rates, step_bias, head, first, end, HEADS)
    beta, log_decay, inside = tl.sigmoid(write), tl.cumsum(own_decay, 0), rows < end - first
    tl.store(by_token(decays, head, LOG_DECAY, tokens, first, DECAY_KINDS) + rows, log_decay, inside)
    tl.store(by_token(decays, head, FROM_START, tokens, first, DECAY_KINDS) + rows, tl.exp(log_decay), inside)
    tl.store(
        by_token(decays, head, TO_END, tokens, first, DECAY_KINDS) + rows, tl.exp(tl.min(log_decay) - log_decay), inside
    )
    between = decays_between(log_decay, end - first)
    store(scores + head * CHUNK, first, end, HEADS * CHUNK, (between * tl.dot(query, tl.trans(key))).to(dtype))
    inverse = _inverse(beta[:, None] * between * tl.dot(key, tl.trans(key)))
    store(solvers + head * CHUNK, first, end, HEADS * CHUNK, (inverse * beta[None, :]).to(dtype))


@triton.jit(do_not_specialize=["tokens"])
def _scan(
    mixed: tl.tensor,
    offsets: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    states: tl.tensor,
    result: tl.tensor,
    initial_state: tl.tensor,
    final_state: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:
    """Everything is transposed, so that what depends on the state is a left factor, which can stay in registers."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    CARRIES: tl.constexpr = initial_state is not None
    head, channel, start, end = scan_at(offsets, HEADS, VALUE)
    dtype = mixed.dtype.element_ty
    queries, own = mixed + head // (HEADS // KEY_HEADS) * KEY, head * VALUE + channel
    state = tl.zeros([BLOCK, KEY], tl.float32)
    if CARRIES:
        state = tl.load(carried_at(initial_state, head, channel, KEY, VALUE))
    for first in range(start, end, CHUNK):
        key = load(queries + KEY_HEADS * KEY, first, end, WIDTH, KEY)
        value = load(mixed + 2 * KEY_HEADS * KEY + own, first, end, WIDTH, BLOCK)
        solver = load(solvers + head * CHUNK, first, end, HEADS * CHUNK, CHUNK)
        from_start = load_decay(decays, head, FROM_START, tokens, first, end)[None, :]
        to_end = load_decay(decays, head, TO_END, tokens, first, end)[None, :]
        decay, rounded = whole_decay(decays, head, tokens, first, end, CARRIES), state.to(dtype)
        missing = tl.trans(value).to(tl.float32) - from_start * tl.dot(rounded, tl.trans(key))
        written = tl.dot(missing.to(dtype), tl.trans(solver))
        state = tl.dot((to_end * written).to(dtype), key, decay * state)
        if states is None:
            recalled = from_start * tl.dot(rounded, tl.trans(load(queries, first, end, WIDTH, KEY)))
            score = load(scores + head * CHUNK, first, end, HEADS * CHUNK, CHUNK)
            written = tl.dot(written.to(dtype), tl.trans(score), recalled)
        else:
            at, stored = state_at(states, first, start, end, head, channel, HEADS, KEY, VALUE, KEY, CARRIES)
            tl.store(at, rounded, stored)
        store(result + own, first, end, HEADS * VALUE, tl.trans(written.to(dtype)))
    if final_state is not None:
        tl.store(carried_at(final_state, head, channel, KEY, VALUE), state)
