"""LoRA's thin products for one linear layer in three launches, where cuBLAS takes up to twelve.

A branch is four numbers: its first hidden value, its first row in `up`, its first output, and its number of outputs.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch, power_of_two

TOKENS = 16  # that a program owns, as it goes through their features
GRADIENT_TOKENS, GRADIENT_FEATURES = 64, 128  # that it takes at once, as it goes through all tokens for its features


class LowRankKernels:
    def __init__(self, down: Tensor, up: Tensor, branches: Sequence[tuple[int, int, int, int]], scale: float) -> None:
        self._down, self._up, self._scale = down, up, scale
        (self._hidden, self._inputs), rank = down.shape, up.shape[1]
        padded = (max(16, power_of_two(count)) for count in (self._hidden, rank))  # the least that `tl.dot` takes
        self._sizes = (self._inputs, self._hidden, rank, *padded, tuple(branches), len(branches))
        self._features = 512 if self._hidden <= 16 else 256  # at once, within 99 kB of shared memory
        widths = [self._inputs, *(count for *_, count in branches)]
        self._feature_blocks = sum(blocks(width, GRADIENT_FEATURES) for width in widths)

    def forward(self, inputs: Tensor, bias: Tensor | None, hidden: Tensor, output: Tensor) -> None:
        """Fills `hidden`, and the branches' part of `output`."""
        tokens, width = output.shape
        tensors = (inputs.contiguous(), self._down, self._up, bias, hidden, output)
        constants = (self._scale, width, *self._sizes, TOKENS, self._features)
        launch(_forward, blocks(tokens, TOKENS), tensors, (tokens,), constants)

    def backward(self, output_grad: Tensor) -> tuple[Tensor, Tensor]:
        tokens, width = output_grad.shape
        input_grad = output_grad.new_empty(tokens, self._inputs)
        hidden_grad = output_grad.new_empty(tokens, self._hidden)
        tensors = (output_grad.contiguous(), self._down, self._up, hidden_grad, input_grad)
        constants = (self._scale, width, *self._sizes, TOKENS, self._features)
        launch(_backward, blocks(tokens, TOKENS), tensors, (tokens,), constants)
        return input_grad, hidden_grad

    def weight_gradients(
        self, inputs: Tensor, hidden: Tensor, hidden_grad: Tensor, output_grad: Tensor, *grads: Tensor, keep: bool
    ) -> None:
        """`grads` are those of `down` and `up`."""
        tokens, width = output_grad.shape
        tensors = (inputs.contiguous(), hidden, hidden_grad, output_grad.contiguous(), *grads)
        constants = (width, *self._sizes, GRADIENT_TOKENS, GRADIENT_FEATURES)
        launch(_weight_gradients, self._feature_blocks, tensors, (tokens, int(keep)), constants)


@triton.jit
def _tile(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor, STRIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a part of a matrix, and which of them lie inside."""
    return base + (rows[:, None] * STRIDE + columns[None, :]), (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def _load(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    at, inside = _tile(base, rows, columns, height, width, STRIDE)
    return tl.load(at, inside, 0.0)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    inputs: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    SCALE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    BRANCHES: tl.constexpr,
    BRANCH_COUNT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TOKENS
    inputs, hidden, output = inputs + first * INPUTS, hidden + first * HIDDEN, output + first * OUTPUTS
    rows, left, every = tl.arange(0, TOKENS), tokens - tl.program_id(0) * TOKENS, tl.arange(0, HIDDEN_BLOCK)
    total = tl.zeros([TOKENS, HIDDEN_BLOCK], tl.float32)
    for start in range(0, INPUTS, FEATURES):
        features = start + tl.arange(0, FEATURES)
        weights = _load(down, every, features, HIDDEN, INPUTS, INPUTS)
        total = tl.dot(_load(inputs, rows, features, left, INPUTS, INPUTS), tl.trans(weights), total)
    at, inside = _tile(hidden, rows, every, left, HIDDEN, HIDDEN)
    tl.store(at, total * SCALE, inside)
    tl.debug_barrier()  # each branch reads its own columns back

    ranks = tl.arange(0, RANK_BLOCK)
    for index in tl.static_range(BRANCH_COUNT):
        own = _load(hidden + BRANCHES[index][0], rows, ranks, left, RANK, HIDDEN)
        for start in range(0, BRANCHES[index][3], FEATURES):
            outputs = start + tl.arange(0, FEATURES)
            factors = _load(up + BRANCHES[index][1] * RANK, outputs, ranks, BRANCHES[index][3], RANK, RANK)
            update = tl.dot(own, tl.trans(factors))
            if bias is not None:
                update += tl.load(bias + BRANCHES[index][2] + outputs, outputs < BRANCHES[index][3])[None, :]
            targets, exist = _tile(output + BRANCHES[index][2], rows, outputs, left, BRANCHES[index][3], OUTPUTS)
            tl.store(targets, update, exist)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    output_grad: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    hidden_grad: tl.tensor,
    input_grad: tl.tensor,
    tokens: tl.tensor,
    SCALE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    BRANCHES: tl.constexpr,
    BRANCH_COUNT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TOKENS
    output_grad, hidden_grad = output_grad + first * OUTPUTS, hidden_grad + first * HIDDEN
    rows, left, ranks = tl.arange(0, TOKENS), tokens - tl.program_id(0) * TOKENS, tl.arange(0, RANK_BLOCK)
    total = tl.zeros([TOKENS, RANK_BLOCK], tl.float32)
    for index in tl.static_range(BRANCH_COUNT):
        for start in range(0, BRANCHES[index][3], FEATURES):
            outputs = start + tl.arange(0, FEATURES)
            factors = _load(up + BRANCHES[index][1] * RANK, outputs, ranks, BRANCHES[index][3], RANK, RANK)
            upstream = _load(output_grad + BRANCHES[index][2], rows, outputs, left, BRANCHES[index][3], OUTPUTS)
            total = tl.dot(upstream, factors, total)
        # Branches that share their hidden values follow each other, and are summed.
        if index == BRANCH_COUNT - 1 or BRANCHES[(index + 1) % BRANCH_COUNT][0] != BRANCHES[index][0]:
            at, inside = _tile(hidden_grad + BRANCHES[index][0], rows, ranks, left, RANK, HIDDEN)
            tl.store(at, total * SCALE, inside)
            total = tl.zeros([TOKENS, RANK_BLOCK], tl.float32)
    tl.debug_barrier()

    every = tl.arange(0, HIDDEN_BLOCK)
    together = _load(hidden_grad, rows, every, left, HIDDEN, HIDDEN)
    for start in range(0, INPUTS, FEATURES):
        features = start + tl.arange(0, FEATURES)
        targets, exist = _tile(input_grad + first * INPUTS, rows, features, left, INPUTS, INPUTS)
        tl.store(targets, tl.dot(together, _load(down, every, features, HIDDEN, INPUTS, INPUTS)), exist)


@triton.jit
def _sum_over_tokens(
    wide: tl.tensor,
    thin: tl.tensor,
    grad: tl.tensor,
    block: tl.tensor,
    tokens: tl.tensor,
    keep: tl.tensor,
    WIDE: tl.constexpr,
    WIDE_STRIDE: tl.constexpr,
    THIN: tl.constexpr,
    THIN_STRIDE: tl.constexpr,
    THIN_BLOCK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """One block of rows of `wide.T @ thin`, if there is such a block."""
    if block >= 0 and block * FEATURES < WIDE:
        features = block * FEATURES + tl.arange(0, FEATURES)
        values, rows = tl.arange(0, THIN_BLOCK), tl.arange(0, TOKENS)
        total = tl.zeros([FEATURES, THIN_BLOCK], tl.float32)
        for start in range(0, tokens, TOKENS):
            first = tl.cast(start, tl.int64)
            left = _load(wide + first * WIDE_STRIDE, rows, features, tokens - start, WIDE, WIDE_STRIDE)
            right = _load(thin + first * THIN_STRIDE, rows, values, tokens - start, THIN, THIN_STRIDE)
            total = tl.dot(tl.trans(left), right, total)
        at, inside = _tile(grad, features, values, WIDE, THIN, THIN)
        if TRANSPOSED:
            at = grad + features[:, None] + values[None, :] * WIDE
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
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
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
        INPUTS, INPUTS, HIDDEN, HIDDEN, HIDDEN_BLOCK, True, TOKENS, FEATURES,
    )
    block -= (INPUTS + FEATURES - 1) // FEATURES
    for index in tl.static_range(BRANCH_COUNT):
        _sum_over_tokens(
            output_grad + BRANCHES[index][2], hidden + BRANCHES[index][0], up_grad + BRANCHES[index][1] * RANK,
            block, tokens, keep, BRANCHES[index][3], OUTPUTS, RANK, HIDDEN, RANK_BLOCK, False, TOKENS, FEATURES,
        )
        block -= (BRANCHES[index][3] + FEATURES - 1) // FEATURES
    # fmt: on
