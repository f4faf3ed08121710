"""What a segment adds to attention. torch's own kernels are slow where they mix dtypes."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch

BLOCK = 2048


def merge_outputs(own: Tensor, earlier: Tensor, weights: Tensor) -> Tensor:
    merged = own.contiguous()
    tensors = (merged, earlier.contiguous(), weights.contiguous())
    launch(_merge, blocks(own.numel(), BLOCK), tensors, (weights.numel(),), (own.shape[2], BLOCK))
    return merged


def accumulate(total: Tensor, term: Tensor) -> Tensor:
    launch(
        _accumulate, blocks(total.numel(), BLOCK), (total, term.contiguous()), (len(total),), (total.stride(0), BLOCK)
    )
    return total


@triton.jit
def _places(rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return places, places < tl.cast(rows, tl.int64) * WIDTH


@triton.jit(do_not_specialize=["rows"])
def _merge(
    own: tl.tensor, earlier: tl.tensor, weights: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places, exist = _places(rows, SIZE, BLOCK)
    first, second = tl.load(own + places, exist).to(tl.float32), tl.load(earlier + places, exist).to(tl.float32)
    tl.store(own + places, first + tl.load(weights + places // SIZE, exist) * (second - first), exist)


@triton.jit(do_not_specialize=["rows"])
def _accumulate(total: tl.tensor, term: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    places, exist = _places(rows, WIDTH, BLOCK)
    tl.store(total + places, tl.load(total + places, exist) + tl.load(term + places, exist).to(tl.float32), exist)
