"""LoRA's thin matmuls for one linear layer in five launches, where cuBLAS takes up to twelve.

Each direction narrows one side of the layer to the hidden values, and widens those to the other. Memory limits both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch, power_of_two

Branch = tuple[int, int, int, int]  # its first hidden value, first factor and first feature, and its number of features


class Tiles(NamedTuple):
    """With 64 hidden values, each must fit the 99 kB of shared memory that some cards have."""

    tokens: int
    features: int
    parts: int  # programs that share a block of tokens, so that few tokens still fill the card
    warps: int
    stages: int


NARROWING = Tiles(64, 128, 8, 4, 3)
WIDENING = Tiles(64, 128, 8, 4, 3)
SUMMING = Tiles(128, 64, 1, 4, 4)


class Side(NamedTuple):
    """The layer's inputs with `down`, or its outputs with `up`, as the kernels take them."""

    width: int
    rank: int
    rank_block: int
    feature_stride: int  # in the factors
    rank_stride: int
    branches: tuple[Branch, ...]
    branch_count: int

    @classmethod
    def of(cls, width: int, factors: Tensor, branches: Sequence[Branch]) -> "Side":
        rank = factors.shape[1]
        padded = max(16, power_of_two(rank))  # the least that `tl.dot` takes
        return cls(width, rank, padded, factors.stride(0), factors.stride(1), tuple(branches), len(branches))


class LowRankKernels:
    def __init__(self, down: Tensor, up: Tensor, outputs: int, branches: Sequence[Branch], scale: float) -> None:
        self._down, self._up, self._scale = down, up, scale
        self._hidden, inputs = down.shape
        self._inputs, self._outputs = Side.of(inputs, down.T, [(0, 0, 0, inputs)]), Side.of(outputs, up, branches)
        self._feature_blocks = sum(blocks(count, SUMMING.features) for *_, count in (*self._inputs.branches, *branches))

    def forward(self, inputs: Tensor, bias: Tensor | None, hidden: Tensor, output: Tensor) -> None:
        """Fills `hidden`, and the branches' part of `output`."""
        self._widen(self._narrow(inputs, self._down, self._inputs), hidden, self._up, bias, output, self._outputs)

    def backward(self, output_grad: Tensor) -> tuple[Tensor, Tensor]:
        terms, tokens = self._narrow(output_grad, self._up, self._outputs), output_grad.shape[0]
        input_grad = output_grad.new_empty(tokens, self._inputs.width)
        hidden_grad = output_grad.new_empty(tokens, self._hidden)
        self._widen(terms, hidden_grad, self._down, None, input_grad, self._inputs)
        return input_grad, hidden_grad

    def weight_gradients(
        self, inputs: Tensor, hidden: Tensor, hidden_grad: Tensor, output_grad: Tensor, *grads: Tensor, keep: bool
    ) -> None:
        """`grads` are those of `down` and `up`."""
        tensors = (inputs.contiguous(), hidden, hidden_grad, output_grad.contiguous(), *grads)
        counts, tiles = (inputs.shape[0], int(keep)), SUMMING
        sizes = (self._inputs.width, self._inputs.rank_block, self._hidden, *self._outputs)
        constants = (*sizes, tiles.tokens, tiles.features)
        launch(_weight_gradients, self._feature_blocks, tensors, counts, constants, tiles.warps, tiles.stages)

    def _narrow(self, wide: Tensor, factors: Tensor, side: Side) -> Tensor:
        """Each part's terms of the hidden values. Adding them atomically would vary the order."""
        tokens, tiles = wide.shape[0], NARROWING
        terms = wide.new_empty(tokens, tiles.parts, self._hidden, dtype=torch.float32)
        programs = blocks(tokens, tiles.tokens) * tiles.parts
        constants = (self._hidden, *side, tiles.tokens, tiles.features, tiles.parts)
        launch(_narrow, programs, (wide.contiguous(), factors, terms), (tokens,), constants, tiles.warps, tiles.stages)
        return terms

    def _widen(
        self, terms: Tensor, thin: Tensor, factors: Tensor, bias: Tensor | None, wide: Tensor, side: Side
    ) -> None:
        tokens, tiles = wide.shape[0], WIDENING
        programs = blocks(tokens, tiles.tokens) * tiles.parts
        constants = (self._scale, NARROWING.parts, self._hidden, *side, tiles.tokens, tiles.features, tiles.parts)
        launch(_widen, programs, (terms, thin, factors, bias, wide), (tokens,), constants, tiles.warps, tiles.stages)


@triton.jit
def _tile(
    base: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr = 1,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a part of a matrix, and which of them lie inside."""
    offsets = rows[:, None] * STRIDE + columns[None, :] * COLUMN_STRIDE
    return base + offsets, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def _load(
    base: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr = 1,
) -> tl.tensor:
    at, inside = _tile(base, rows, columns, height, width, STRIDE, COLUMN_STRIDE)
    return tl.load(at, inside, 0.0)


@triton.jit(do_not_specialize=["tokens"])
def _narrow(
    wide: tl.tensor,
    factors: tl.tensor,
    terms: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    FEATURE_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    BRANCHES: tl.constexpr,
    BRANCH_COUNT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    first, part = tl.program_id(0) // PARTS * TOKENS, tl.program_id(0) % PARTS
    wide, terms = wide + first.to(tl.int64) * WIDTH, terms + (first.to(tl.int64) * PARTS + part) * HIDDEN
    rows, left, ranks = tl.arange(0, TOKENS), tokens - first, tl.arange(0, RANK_BLOCK)
    total = tl.zeros([TOKENS, RANK_BLOCK], tl.float32)
    for index in tl.static_range(BRANCH_COUNT):
        own_factors = factors + BRANCHES[index][1] * FEATURE_STRIDE
        for start in range(part * FEATURES, BRANCHES[index][3], PARTS * FEATURES):
            features = start + tl.arange(0, FEATURES)
            values = _load(wide + BRANCHES[index][2], rows, features, left, BRANCHES[index][3], WIDTH)
            weights = _load(own_factors, features, ranks, BRANCHES[index][3], RANK, FEATURE_STRIDE, RANK_STRIDE)
            total = tl.dot(values, weights, total)
        # Branches that share their hidden values follow each other, and are summed.
        if index == BRANCH_COUNT - 1 or BRANCHES[(index + 1) % BRANCH_COUNT][0] != BRANCHES[index][0]:
            at, inside = _tile(terms + BRANCHES[index][0], rows, ranks, left, RANK, PARTS * HIDDEN)
            tl.store(at, total, inside)
            total = tl.zeros([TOKENS, RANK_BLOCK], tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _widen(
    terms: tl.tensor,
    thin: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    wide: tl.tensor,
    tokens: tl.tensor,
    SCALE: tl.constexpr,
    TERMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    FEATURE_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    BRANCHES: tl.constexpr,
    BRANCH_COUNT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Also fills `thin` with the sum of the terms, as it is rounded for the matmul."""
    first, part = (tl.program_id(0) // PARTS * TOKENS).to(tl.int64), tl.program_id(0) % PARTS
    terms, thin, wide = terms + first * (TERMS * HIDDEN), thin + first * HIDDEN, wide + first * WIDTH
    rows, left, ranks = tl.arange(0, TOKENS), tokens - first.to(tl.int32), tl.arange(0, RANK_BLOCK)
    for index in tl.static_range(BRANCH_COUNT):
        total = tl.zeros([TOKENS, RANK_BLOCK], tl.float32)
        for term in tl.static_range(TERMS):
            total += _load(terms + term * HIDDEN + BRANCHES[index][0], rows, ranks, left, RANK, TERMS * HIDDEN)
        own = (total * SCALE).to(thin.dtype.element_ty)
        if part == 0:
            at, inside = _tile(thin + BRANCHES[index][0], rows, ranks, left, RANK, HIDDEN)
            tl.store(at, own, inside)
        own_factors = factors + BRANCHES[index][1] * FEATURE_STRIDE
        for start in range(part * FEATURES, BRANCHES[index][3], PARTS * FEATURES):
            features = start + tl.arange(0, FEATURES)
            weights = _load(own_factors, ranks, features, RANK, BRANCHES[index][3], RANK_STRIDE, FEATURE_STRIDE)
            update = tl.dot(own, weights)
            if bias is not None:
                update += tl.load(bias + BRANCHES[index][2] + features, features < BRANCHES[index][3])[None, :]
            targets, exist = _tile(wide + BRANCHES[index][2], rows, features, left, BRANCHES[index][3], WIDTH)
            tl.store(targets, update, exist)


@triton.jit
def _sum_over_tokens(
    wide: tl.tensor,
    thin: tl.tensor,
    grad: tl.tensor,
    block: tl.tensor,
    tokens: tl.tensor,
    keep: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    FEATURE_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """One block of the `COUNT` rows of `wide.T @ thin`, if there is such a block."""
    if block >= 0 and block * FEATURES < COUNT:
        features = block * FEATURES + tl.arange(0, FEATURES)
        ranks, rows = tl.arange(0, RANK_BLOCK), tl.arange(0, TOKENS)
        total = tl.zeros([FEATURES, RANK_BLOCK], tl.float32)
        for start in range(0, tokens, TOKENS):
            first = tl.cast(start, tl.int64)
            left = _load(wide + first * WIDTH, rows, features, tokens - start, COUNT, WIDTH)
            right = _load(thin + first * HIDDEN, rows, ranks, tokens - start, RANK, HIDDEN)
            total = tl.dot(tl.trans(left), right, total)
        at, inside = _tile(grad, features, ranks, COUNT, RANK, FEATURE_STRIDE, RANK_STRIDE)
        if keep != 0:
            total += tl.load(at, inside)
        tl.store(at, total, inside)


@triton.jit(do_not_specialize=["tokens", "keep"])
def _weight_gradients(
    inputs: tl.tensor,
    hidden: tl.tensor,
    hidden_grad: tl.tensor,
    output_grad: tl.tensor,
    down_grad: tl.tensor,
    up_grad: tl.tensor,
    tokens: tl.tensor,
    keep: tl.tensor,
    INPUTS: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    FEATURE_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    BRANCHES: tl.constexpr,
    BRANCH_COUNT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """The programs take the blocks of the inputs, and then those of each branch's outputs."""
    block = tl.program_id(0)
    # fmt: off
    _sum_over_tokens(
        inputs, hidden_grad, down_grad, block, tokens, keep,
        INPUTS, INPUTS, HIDDEN, HIDDEN, HIDDEN_BLOCK, 1, INPUTS, TOKENS, FEATURES,
    )
    block -= (INPUTS + FEATURES - 1) // FEATURES
    for index in tl.static_range(BRANCH_COUNT):
        _sum_over_tokens(
            output_grad + BRANCHES[index][2], hidden + BRANCHES[index][0], up_grad + BRANCHES[index][1] * RANK,
            block, tokens, keep,
            BRANCHES[index][3], OUTPUTS, HIDDEN, RANK, RANK_BLOCK, FEATURE_STRIDE, RANK_STRIDE, TOKENS, FEATURES,
        )
        block -= (BRANCHES[index][3] + FEATURES - 1) // FEATURES
    # fmt: on
