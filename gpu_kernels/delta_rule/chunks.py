"""Where the delta rule's kernels find a chunk's values."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = tl.constexpr(64)
BLOCK = tl.constexpr(64)  # of a head's channels
LOG_DECAY, FROM_START, TO_END, DECAY_KINDS = map(tl.constexpr, range(4))  # G, e and d


class Sizes(NamedTuple):
    key_heads: int
    heads: int  # of values
    key_size: int
    value_size: int


class Operands(NamedTuple):
    """All are contiguous."""

    mixed: Tensor  # `[tokens, all of Q, K and V]`
    controls: Tensor  # `[tokens, b and a, heads]`
    log_rates: Tensor
    step_bias: Tensor
    state: Tensor | None  # before a lone example: `[heads, key size, value size]` in fp32
    offsets: Tensor  # of the examples
    table: Tensor
    sizes: Sizes

    @property
    def carries(self) -> bool:
        """Whether a state comes in before the first chunk, and goes out after the last."""
        return self.state is not None

    def new_carried(self) -> Tensor | None:
        return None if self.state is None else torch.empty_like(self.state)

    def new_heads(self, size: int) -> Tensor:
        return self.mixed.new_empty(len(self.mixed), self.sizes.heads, size)

    def new_states(self) -> Tensor:
        """Transposed, at a chunk's first token over 64. Those at an example's ends are stored only if carried."""
        _, heads, key_size, value_size = self.sizes
        chunks = len(self.table) if self.carries else len(self.mixed) // CHUNK.value
        return self.mixed.new_empty(chunks + 1, heads, value_size, key_size)

    @property
    def scans(self) -> int:
        """Each block of a state's value channels goes its own way through an example."""
        return (len(self.offsets) - 1) * self.sizes.heads * self.sizes.value_size // int(BLOCK.value)


def chunk_table(lengths: Sequence[int]) -> Tensor:
    """Each chunk's first token, and the start and end of its example."""
    examples = pairwise(accumulate(lengths, initial=0))
    rows = [(first, start, end) for start, end in examples for first in range(start, end, CHUNK.value)]
    return torch.tensor(rows, dtype=torch.int32)


@triton.jit
def chunk_at(table: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(table + 3 * chunk), tl.load(table + 3 * chunk + 1), tl.load(table + 3 * chunk + 2)


@triton.jit
def scan_at(offsets: tl.tensor, HEADS: tl.constexpr, VALUE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's head, its first value channel, and the start and end of its example."""
    channel, example = tl.program_id(0) * BLOCK % (HEADS * VALUE), tl.program_id(0) // (HEADS * VALUE // BLOCK)
    return (
        channel // VALUE,
        tl.multiple_of(channel % VALUE, BLOCK),
        tl.load(offsets + example),
        tl.load(offsets + example + 1),
    )


@triton.jit
def _rows(
    base: tl.tensor, first: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.arange(0, CHUNK)[:, None]
    return base + tl.cast(first, tl.int64) * STRIDE + (rows * STRIDE + tl.arange(0, WIDTH)[None, :]), rows < end - first


@triton.jit
def load(base: tl.tensor, first: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Tokens past the example's end are zero, so they write nothing into the state."""
    at, inside = _rows(base, first, end, STRIDE, WIDTH)
    return tl.load(at, inside, 0.0)


@triton.jit
def store(base: tl.tensor, first: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, tile: tl.tensor) -> None:
    at, inside = _rows(base, first, end, STRIDE, tile.shape[1])
    tl.store(at, tile, inside)


@triton.jit
def by_token(
    base: tl.tensor, head: tl.tensor, kind: tl.tensor, tokens: tl.tensor, first: tl.tensor, KINDS: tl.constexpr
) -> tl.tensor:
    """The address of a chunk's first number in `[heads, kinds, tokens]`."""
    return base + tl.cast(head * KINDS + kind, tl.int64) * tokens + first


@triton.jit
def load_decay(
    decays: tl.tensor, head: tl.tensor, KIND: tl.constexpr, tokens: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tl.tensor:
    rows = tl.arange(0, CHUNK)
    return tl.load(by_token(decays, head, KIND, tokens, first, DECAY_KINDS) + rows, rows < end - first, 0.0)


@triton.jit
def last_row(first: tl.tensor, end: tl.tensor, CARRIES: tl.constexpr) -> tl.tensor:
    """Of a chunk that a state follows. Only a carried state can follow one that is partly filled."""
    return tl.minimum(end - first, CHUNK) - 1 if CARRIES else CHUNK - 1


@triton.jit
def whole_decay(
    decays: tl.tensor, head: tl.tensor, tokens: tl.tensor, first: tl.tensor, end: tl.tensor, CARRIES: tl.constexpr
) -> tl.tensor:
    """`e[last]`, or zero where no state follows the chunk."""
    at = by_token(decays, head, FROM_START, tokens, first, DECAY_KINDS) + last_row(first, end, CARRIES)
    return tl.load(at, (first + CHUNK < end) | CARRIES, 0.0)


@triton.jit
def decays_between(log_decay: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`D`, for a chunk of so many tokens."""
    rows = tl.arange(0, CHUNK)
    seen = (rows[:, None] >= rows[None, :]) & (rows[:, None] < count)
    return tl.where(seen, tl.exp(log_decay[:, None] - log_decay[None, :]), 0.0)


@triton.jit
def state_at(
    states: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    CARRIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of `[a block of value channels, WIDTH key channels]`, and whether a state is stored there."""
    corner = ((tl.cast(first // CHUNK, tl.int64) * HEADS + head) * VALUE + channel) * KEY
    rows, token = tl.arange(0, BLOCK)[:, None], tl.full([1, 1], first, tl.int32)
    return states + corner + (rows * KEY + tl.arange(0, WIDTH)[None, :]), (start < token) & (token < end) | CARRIES


@triton.jit
def carried_at(
    state: tl.tensor, head: tl.tensor, channel: tl.tensor, KEY: tl.constexpr, VALUE: tl.constexpr
) -> tl.tensor:
    """The addresses of `[a block of value channels, key channels]` in a carried state, which is not transposed."""
    return state + head * KEY * VALUE + channel + (tl.arange(0, BLOCK)[:, None] + tl.arange(0, KEY)[None, :] * VALUE)


@triton.jit
def rates_of(
    controls: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """By token: `b`, the decay's logarithm, and the derivative of that by `a`."""
    rows = tl.arange(0, CHUNK)
    at, inside = controls + (first + rows).to(tl.int64) * (2 * HEADS) + head, rows < end - first
    step = tl.load(at + HEADS, inside, 0.0).to(tl.float32) + tl.load(step_bias + head).to(tl.float32)
    rate, small = -tl.exp(tl.load(log_rates + head).to(tl.float32)), tl.exp(-tl.abs(step))
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))  # 1 + small would round
    log_decay = tl.where(inside, rate * (tl.maximum(step, 0.0) + log1p), 0.0)
    return tl.load(at, inside, 0.0).to(tl.float32), log_decay, rate * tl.sigmoid(step)
