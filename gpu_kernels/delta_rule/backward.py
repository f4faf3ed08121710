"""The delta rule's backward pass. A leading `d` marks a gradient, and `dS` is that of the state after the chunk.

    dU = P' dO + d * K dS         dV = T' dU         earlier dS = e[last] dS + Q' (e * dO) - K' (e * dV)

Only that is sequential. With `A = D * dO U'`, and `B = -D * dV U'` below the diagonal, all chunks then compute

    dQ = A K + e * dO S'         dK = A' Q + (B + B') K + d * U dS' - e * dV S'

Every term with a decay adds to the gradient of `G`, and `b` gets `exp(-b)` times the diagonal of `dV U'`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .chunks import (
    BLOCK,
    CHUNK,
    FROM_START,
    LOG_DECAY,
    TO_END,
    Operands,
    by_token,
    carried_at,
    chunk_at,
    decays_between,
    last_row,
    load,
    load_decay,
    rates_of,
    scan_at,
    state_at,
    store,
    whole_decay,
)
from .forward import Prepared, scan

SCANNING = (4, 2)  # warps and stages
WITHIN = (4, 1)
ACROSS = (4, 2)
WRITE_TERM, WITHIN_TERM, ACROSS_TERMS = map(tl.constexpr, range(3))


def backward(
    operands: Operands, prepared: Prepared, output_grad: Tensor, final_state_grad: Tensor | None
) -> tuple[Tensor, ...]:
    """The gradients of the first four operands, and of the state if there is one."""
    mixed, controls, log_rates, step_bias, _, offsets, table, sizes = operands
    assert (final_state_grad is not None) == operands.carries
    tokens, chunks, key_blocks = len(mixed), len(table), sizes.key_size // BLOCK.value
    states, state_grads, mixed_grad = operands.new_states(), operands.new_states(), torch.empty_like(mixed)
    written, output_grad = scan(operands, prepared, states), output_grad.contiguous()
    state_grad = operands.new_carried()
    ends = None if final_state_grad is None else final_state_grad.contiguous(), state_grad
    tensors: tuple[Tensor | None, ...] = (mixed, offsets, *prepared, output_grad, state_grads, mixed_grad, *ends)
    launch(_scan_back, operands.scans, tensors, (tokens,), sizes, *SCANNING)

    kinds = ACROSS_TERMS.value + key_blocks * sizes.value_size // BLOCK.value
    terms = mixed.new_empty(sizes.heads, kinds, tokens, dtype=torch.float32)
    pairs = mixed.new_empty(tokens, sizes.key_heads, 2, CHUNK.value)  # A and B, summed over a key's value heads
    shared, constants = (mixed, table, prepared.decays, written, output_grad, mixed_grad, pairs, terms), (*sizes, kinds)
    launch(_within, chunks * sizes.key_heads, shared, (tokens,), constants, *WITHIN)
    tensors, programs = (*shared, states, state_grads), chunks * sizes.key_heads * key_blocks
    launch(_across, programs, tensors, (tokens,), (*constants, operands.carries), *ACROSS)

    controls_grad, by_chunk = torch.empty_like(controls), terms.new_empty(chunks, 2, sizes.heads)
    tensors = (controls, log_rates, step_bias, table, terms, controls_grad, by_chunk)
    launch(_back_to_controls, chunks * sizes.heads, tensors, (tokens,), (sizes.heads, kinds), warps=1)
    log_rates_grad, step_bias_grad = by_chunk.sum(0)
    grads = mixed_grad, controls_grad, log_rates_grad, step_bias_grad
    return grads if state_grad is None else (*grads, state_grad)


@triton.jit(do_not_specialize=["tokens"])
def _scan_back(
    mixed: tl.tensor,
    offsets: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    output_grad: tl.tensor,
    state_grads: tl.tensor,
    mixed_grad: tl.tensor,
    final_state_grad: tl.tensor,
    initial_state_grad: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:
    """Transposed, like the forward scan. It stores `dV`, and each `dS` in the place of its state."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    CARRIES: tl.constexpr = final_state_grad is not None
    head, channel, start, end = scan_at(offsets, HEADS, VALUE)
    dtype = mixed.dtype.element_ty
    queries, own = mixed + head // (HEADS // KEY_HEADS) * KEY, head * VALUE + channel
    state_grad, chunks = tl.zeros([BLOCK, KEY], tl.float32), tl.cdiv(end - start, CHUNK)
    if CARRIES:
        state_grad = tl.load(carried_at(final_state_grad, head, channel, KEY, VALUE))
    for done in range(chunks):
        first = start + (chunks - 1 - done) * CHUNK
        query, key = load(queries, first, end, WIDTH, KEY), load(queries + KEY_HEADS * KEY, first, end, WIDTH, KEY)
        gradient = tl.trans(load(output_grad + own, first, end, HEADS * VALUE, BLOCK))
        score = load(scores + head * CHUNK, first, end, HEADS * CHUNK, CHUNK)
        solver = load(solvers + head * CHUNK, first, end, HEADS * CHUNK, CHUNK)
        from_start = load_decay(decays, head, FROM_START, tokens, first, end)[None, :]
        to_end = load_decay(decays, head, TO_END, tokens, first, end)[None, :]
        decay, rounded = whole_decay(decays, head, tokens, first, end, CARRIES), state_grad.to(dtype)
        at, stored = state_at(state_grads, first + CHUNK, start, end, head, channel, HEADS, KEY, VALUE, KEY, CARRIES)
        tl.store(at, rounded, stored)
        written_grad = tl.dot(gradient, score, to_end * tl.dot(rounded, tl.trans(key)))
        value_grad = tl.dot(written_grad.to(dtype), solver)
        state_grad = tl.dot((from_start * gradient).to(dtype), query, decay * state_grad)
        state_grad = tl.dot((-from_start * value_grad).to(dtype), key, state_grad)
        store(mixed_grad + 2 * KEY_HEADS * KEY + own, first, end, WIDTH, tl.trans(value_grad.to(dtype)))
    if CARRIES:
        tl.store(carried_at(initial_state_grad, head, channel, KEY, VALUE), state_grad)


@triton.jit(do_not_specialize=["tokens"])
def _within(
    mixed: tl.tensor,
    table: tl.tensor,
    decays: tl.tensor,
    written: tl.tensor,
    output_grad: tl.tensor,
    mixed_grad: tl.tensor,
    pairs: tl.tensor,
    terms: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KINDS: tl.constexpr,
) -> None:
    """What passes between the tokens of a chunk: `A`, `B`, and their terms of the controls' gradients."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    dtype = mixed.dtype.element_ty
    key_head, rows = tl.program_id(0) % KEY_HEADS, tl.arange(0, CHUNK)
    first, _, end = chunk_at(table, tl.program_id(0) // KEY_HEADS)
    key = load(mixed + (KEY_HEADS + key_head) * KEY, first, end, WIDTH, KEY)
    query_key = tl.dot(load(mixed + key_head * KEY, first, end, WIDTH, KEY), tl.trans(key)).to(dtype)
    key_key, below = tl.dot(key, tl.trans(key)).to(dtype), rows[:, None] > rows[None, :]
    reads, recalls = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        writes = tl.trans(load(written + head * VALUE, first, end, HEADS * VALUE, VALUE))
        read = tl.dot(load(output_grad + head * VALUE, first, end, HEADS * VALUE, VALUE), writes)
        recall = tl.dot(load(mixed_grad + 2 * KEY_HEADS * KEY + head * VALUE, first, end, WIDTH, VALUE), writes)
        diagonal = tl.sum(tl.where(rows[:, None] == rows[None, :], recall, 0.0), 1)
        between = decays_between(load_decay(decays, head, LOG_DECAY, tokens, first, end), end - first)
        read, recall = between * read, tl.where(below, -between * recall, 0.0)
        reads, recalls = reads + read, recalls + recall
        spans = tl.where(below, read * query_key + recall * key_key, 0.0)
        tl.store(by_token(terms, head, WRITE_TERM, tokens, first, KINDS) + rows, diagonal, rows < end - first)
        decay_term = tl.sum(spans, 1) - tl.sum(spans, 0)
        tl.store(by_token(terms, head, WITHIN_TERM, tokens, first, KINDS) + rows, decay_term, rows < end - first)
    store(pairs + 2 * key_head * CHUNK, first, end, 2 * KEY_HEADS * CHUNK, reads.to(dtype))
    store(pairs + (2 * key_head + 1) * CHUNK, first, end, 2 * KEY_HEADS * CHUNK, recalls.to(dtype))


@triton.jit(do_not_specialize=["tokens"])
def _across(
    mixed: tl.tensor,
    table: tl.tensor,
    decays: tl.tensor,
    written: tl.tensor,
    output_grad: tl.tensor,
    mixed_grad: tl.tensor,
    pairs: tl.tensor,
    terms: tl.tensor,
    states: tl.tensor,
    state_grads: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KINDS: tl.constexpr,
    CARRIES: tl.constexpr,
) -> None:
    """Adds what passes through the state, for a block of `dQ` and `dK`."""
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    own, rows = tl.multiple_of(tl.program_id(0) % (KEY_HEADS * KEY // BLOCK) * BLOCK, BLOCK), tl.arange(0, CHUNK)
    dtype = mixed.dtype.element_ty
    key_head, key_block = own // KEY, own % KEY // BLOCK
    first, start, end = chunk_at(table, tl.program_id(0) // (KEY_HEADS * KEY // BLOCK))
    query, key = (
        load(mixed + own, first, end, WIDTH, BLOCK),
        load(mixed + KEY_HEADS * KEY + own, first, end, WIDTH, BLOCK),
    )
    reads = load(pairs + 2 * key_head * CHUNK, first, end, 2 * KEY_HEADS * CHUNK, CHUNK)
    recalls = load(pairs + (2 * key_head + 1) * CHUNK, first, end, 2 * KEY_HEADS * CHUNK, CHUNK)
    query_grad = tl.dot(reads, key)
    key_grad = tl.dot(tl.trans(recalls), key, tl.dot(recalls, key, tl.dot(tl.trans(reads), query)))
    for block in range(GROUP * VALUE // BLOCK):
        values = key_head * GROUP * VALUE + block * BLOCK
        head, channel = values // VALUE, tl.multiple_of(values % VALUE, BLOCK)
        at, stored = state_at(states, first, start, end, head, channel, HEADS, KEY, VALUE, BLOCK, CARRIES)
        state = tl.load(at + key_block * BLOCK, stored, 0.0)
        at, stored = state_at(state_grads, first + CHUNK, start, end, head, channel, HEADS, KEY, VALUE, BLOCK, CARRIES)
        state_grad = tl.load(at + key_block * BLOCK, stored, 0.0)
        from_start = load_decay(decays, head, FROM_START, tokens, first, end)[:, None]
        to_end = load_decay(decays, head, TO_END, tokens, first, end)[:, None]
        read = from_start * tl.dot(load(output_grad + values, first, end, HEADS * VALUE, BLOCK), state)
        recall = from_start * tl.dot(load(mixed_grad + 2 * KEY_HEADS * KEY + values, first, end, WIDTH, BLOCK), state)
        write = to_end * tl.dot(load(written + values, first, end, HEADS * VALUE, BLOCK), state_grad)
        query_grad, key_grad = query_grad + read, key_grad + (write - recall)
        kept = whole_decay(decays, head, tokens, first, end, CARRIES) * tl.sum(state.to(tl.float32) * state_grad)
        of_writes = tl.sum(key * write, 1)
        term = (
            tl.sum(query * read - key * recall, 1)
            - of_writes
            + tl.where(rows == last_row(first, end, CARRIES), kept + tl.sum(of_writes), 0.0)
        )
        kind = (key_block * VALUE + channel) // BLOCK + ACROSS_TERMS
        tl.store(by_token(terms, head, kind, tokens, first, KINDS) + rows, term, rows < end - first)
    store(mixed_grad + own, first, end, WIDTH, query_grad.to(dtype))
    store(mixed_grad + KEY_HEADS * KEY + own, first, end, WIDTH, key_grad.to(dtype))


@triton.jit(do_not_specialize=["tokens"])
def _back_to_controls(
    controls: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    table: tl.tensor,
    terms: tl.tensor,
    controls_grad: tl.tensor,
    by_chunk: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    KINDS: tl.constexpr,
) -> None:
    chunk, head, rows = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
    first, _, end = chunk_at(table, chunk)
    write, log_decay, slope = rates_of(controls, log_rates, step_bias, head, first, end, HEADS)
    inside, total = rows < end - first, tl.zeros([CHUNK], tl.float32)
    for kind in tl.static_range(WITHIN_TERM, KINDS):
        total += tl.load(by_token(terms, head, kind, tokens, first, KINDS) + rows, inside, 0.0)
    log_decay_grad = tl.cumsum(total, 0, reverse=True)
    diagonal = tl.load(by_token(terms, head, WRITE_TERM, tokens, first, KINDS) + rows, inside, 0.0)
    at = controls_grad + (first + rows).to(tl.int64) * (2 * HEADS) + head
    tl.store(at, tl.exp(tl.minimum(-write, 60.0)) * diagonal, inside)  # where it would overflow, the diagonal is zero
    tl.store(at + HEADS, log_decay_grad * slope, inside)
    tl.store(by_chunk + 2 * chunk * HEADS + head, tl.sum(log_decay_grad * log_decay))
    tl.store(by_chunk + (2 * chunk + 1) * HEADS + head, tl.sum(log_decay_grad * slope))
