"""From 4-bit codes and their scales to a matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch

BYTES = 512  # of codes, for one program


def dequantise(packed: Tensor, scales: Tensor, levels: Tensor, run: int, dtype: torch.dtype) -> Tensor:
    rows, width = len(packed), scales.shape[1] * run
    output = packed.new_empty(rows, width, dtype=dtype)
    launch(_dequantise, rows * blocks(width, 2 * BYTES), (packed, scales, levels, output), (), (width, run, BYTES))
    return output


@triton.jit
def _dequantise(
    packed: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    per_row, row_bytes = (WIDTH + 2 * BYTES - 1) // (2 * BYTES), (WIDTH + 1) // 2
    row, first = (tl.program_id(0) // per_row).to(tl.int64), tl.program_id(0) % per_row * BYTES
    places, columns = first + tl.arange(0, BYTES), 2 * first + tl.arange(0, 2 * BYTES)
    pairs = tl.load(packed + row * row_bytes + places, places < row_bytes, 0).to(tl.int32)
    values = tl.load(levels + tl.interleave(pairs >> 4, pairs & 15))
    scale = tl.load(scales + row * (WIDTH // RUN) + columns // RUN, columns < WIDTH)
    tl.store(output + row * WIDTH + columns, values * scale, columns < WIDTH)
