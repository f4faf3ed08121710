"""A padded copy of strided rows in one launch, at the memory's speed."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch

BLOCK = 2048


def pad_rows(values: Tensor, length: int) -> Tensor:
    result, values = values.new_empty(length, *values.shape[1:]), values.flatten(1)
    width, stride = values.shape[1], values.stride(0) if len(values) > 1 else values.shape[1]
    launch(_pad, length * blocks(width, BLOCK), (values, result), (len(values),), (width, stride, BLOCK))
    return result


@triton.jit(do_not_specialize=["rows"])
def _pad(
    values: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    per_row = (WIDTH + BLOCK - 1) // BLOCK
    row, columns = (tl.program_id(0) // per_row).to(tl.int64), tl.program_id(0) % per_row * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(values + row * STRIDE + columns, columns < tl.where(row < rows, WIDTH, 0), 0.0)
    tl.store(result + row * WIDTH + columns, own, columns < WIDTH)
