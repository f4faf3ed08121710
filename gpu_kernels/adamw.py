"""Unscaling, clipping, AdamW and the half-precision copy: one pass and one launch for any number of tensors."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks

BLOCK = 1024
MOST_BLOCKS_A_CHUNK = 64  # the table has a row for each chunk, and a short chunk launches as many as a long one


class TensorTable:
    """Holds addresses, so the tensors must stay where they are."""

    def __init__(self, tensors: Sequence[Sequence[Tensor]]) -> None:
        """Each entry is a master, its gradient, its two moments and its weights, all contiguous."""
        self._tensors, chunks = tensors, []
        self._blocks = min(MOST_BLOCKS_A_CHUNK, blocks(max(entry[0].numel() for entry in tensors), BLOCK))
        for entry in tensors:
            size, length = entry[0].numel(), BLOCK * self._blocks
            starts = np.arange(0, size, length, dtype=np.int64)
            addresses = [tensor.data_ptr() + starts * tensor.itemsize for tensor in entry]
            chunks.append(np.column_stack([*addresses, np.minimum(length, size - starts)]))
        table = np.concatenate(chunks)
        self._table = torch.from_numpy(table).to(tensors[0][0].device)
        self._aligned = not (table[:, :-1] % 16).any() and not (table[:, -1] % 8).any()
        self._rounded = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}.get(tensors[0][-1].dtype)

    def update(self, *coefficients: float) -> None:
        """They are the kernel's, in its order."""
        grid = (len(self._table) * self._blocks,)
        _update[grid](self._table, *map(float, coefficients), self._rounded, self._aligned, BLOCK, self._blocks)


@triton.jit
def _pointer(entry: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(entry).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _update(
    table: tl.tensor,
    unscale: tl.tensor,
    mean_rate: tl.tensor,
    square_rate: tl.tensor,
    decay: tl.tensor,
    step_size: tl.tensor,
    root_correction: tl.tensor,
    epsilon: tl.tensor,
    ROUNDED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS_A_CHUNK: tl.constexpr,
) -> None:
    entry = table + tl.program_id(0) // BLOCKS_A_CHUNK * 6
    at, size = tl.program_id(0) % BLOCKS_A_CHUNK * BLOCK + tl.arange(0, BLOCK), tl.load(entry + 5).to(tl.int32)
    if ALIGNED:
        size = tl.multiple_of(size, 8)
    inside = at < size
    masters = _pointer(entry, tl.float32, ALIGNED) + at
    means = _pointer(entry + 2, tl.float32, ALIGNED) + at
    mean_squares = _pointer(entry + 3, tl.float32, ALIGNED) + at
    grad = tl.load(_pointer(entry + 1, tl.float32, ALIGNED) + at, inside, 0.0) * unscale
    master, mean, mean_square = tl.load(masters, inside), tl.load(means, inside), tl.load(mean_squares, inside, 0.0)
    mean += (grad - mean) * mean_rate
    mean_square += (grad * grad - mean_square) * square_rate
    master = master * decay - step_size * mean / (tl.sqrt(mean_square) * root_correction + epsilon)
    tl.store(means, mean, inside)
    tl.store(mean_squares, mean_square, inside)
    tl.store(masters, master, inside)
    if ROUNDED is not None:
        tl.store(_pointer(entry + 4, ROUNDED, ALIGNED) + at, master, inside)
