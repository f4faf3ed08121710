"""Causal attention over rows of mixed lengths: each long one by cuDNN, and the short ones by flash attention.

cuDNN is nearly twice as fast from Hopper on, but builds a plan for every new shape. So a row is padded to one of a few
lengths, whose plans are all built at the start. No token sees the padding that follows it, which gets no gradient.
"""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from ....parallel.device import fused
from ...micro_batch import Boundaries

LEAST_SCORES = 32 * 2048**2  # heads times length squared. With less, the copies and launches cost what cuDNN gains
FEWEST_TOKENS = 1024
LENGTHS_AN_OCTAVE = 8
SMALLEST_STEP = 256

# From the query, key, value, output and output's gradient of a kernel's rows, to the gradients of the first three.
Backward = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def shortest_row(heads: int) -> int:
    """That cuDNN takes."""
    return max(FEWEST_TOKENS, math.isqrt(LEAST_SCORES // heads))


@functools.cache
def padded_lengths(shortest: int, longest: int) -> list[int]:
    lengths = [longest]
    while (step := max(SMALLEST_STEP, 2 ** ((lengths[0] - 1).bit_length() - 1) // LENGTHS_AN_OCTAVE)) < lengths[0]:
        if (below := (lengths[0] - 1) // step * step) < shortest:
            break
        lengths.insert(0, below)
    return lengths


class AttendByRow(torch.autograd.Function):
    """It keeps no padded input, but pads them again."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, examples: Boundaries) -> Tensor:
        heads, size = query.shape[1:]
        lengths = padded_lengths(shortest_row(heads), examples.longest_in_job)
        _build_plans(tuple(lengths), heads, key.shape[1], size, query.dtype, query.device)
        outputs, context.backwards = [], []
        for rows, kernel in _kernels(examples, shortest_row(heads), lengths):
            output, backward = kernel([x[rows] for x in (query, key, value)])
            outputs.append(output)
            context.backwards.append((rows, backward))
        context.save_for_backward(query, key, value, output := _joined(outputs))
        return output

    @staticmethod
    def backward(context: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = (*context.saved_tensors, output_grad)
        by_kernel = [backward([x[rows] for x in tensors]) for rows, backward in context.backwards]
        return *map(_joined, zip(*by_kernel, strict=True)), None


Kernel = Callable[[Sequence[Tensor]], tuple[Tensor, Backward]]


def _kernels(examples: Boundaries, shortest: int, lengths: Sequence[int]) -> Iterator[tuple[slice, Kernel]]:
    starts = list(accumulate(examples.lengths, initial=0))
    for fits, run in groupby(range(len(examples.lengths)), lambda at: shortest <= examples.lengths[at] <= lengths[-1]):
        numbers = list(run)
        if fits:
            for at in numbers:
                padded = lengths[bisect_left(lengths, examples.lengths[at])]
                yield slice(starts[at], starts[at + 1]), functools.partial(_padded_row, padded)
        else:
            first, end = numbers[0], numbers[-1] + 1
            offsets, longest = examples.offsets[first : end + 1] - starts[first], max(examples.lengths[first:end])
            yield slice(starts[first], starts[end]), functools.partial(_flash, offsets, longest)


def _padded_row(length: int, inputs: Sequence[Tensor]) -> tuple[Tensor, Backward]:
    tokens = len(inputs[0])

    def padded(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [pad_rows(x, length).transpose(0, 1)[None] for x in tensors]

    output, normalisers, backward = cudnn(padded(inputs), True)
    return output[0].transpose(0, 1)[:tokens], lambda kept: [
        x[0].transpose(0, 1)[:tokens] for x in backward(padded(kept), normalisers)
    ]


def cudnn(inputs: Sequence[Tensor], causal: bool) -> tuple[Tensor, Tensor, Callable[..., Sequence[Tensor]]]:
    """Of `[1, heads, tokens, head size]`. The backward pass is also given the normalisers."""
    output, normalisers, *places, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *inputs, None, True, is_causal=causal
    )
    backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
    rest = (seed, offset, None, *places, 0.0, causal)
    return output, normalisers, lambda kept, normalisers: backward(kept[4], *kept[:4], normalisers, *rest)


def _flash(offsets: Tensor, longest: int, inputs: Sequence[Tensor]) -> tuple[Tensor, Backward]:
    places = offsets, offsets, longest, longest, 0.0, True
    output, normalisers, *random, _ = torch.ops.aten._flash_attention_forward(*inputs, *places, False)
    return output, lambda kept: torch.ops.aten._flash_attention_backward(
        kept[4], *kept[:4], normalisers, *places, *random
    )


@functools.cache
def _build_plans(
    lengths: Sequence[int], heads: int, key_heads: int, size: int, dtype: torch.dtype, device: torch.device
) -> None:
    query, key = (torch.zeros(1, count, size, dtype=dtype, device=device) for count in (heads, key_heads))
    for length in lengths:
        _padded_row(length, [query, key, key])[1]([query, key, key, query, query])


@fused("padding")
def pad_rows(values: Tensor, length: int) -> Tensor:
    """A contiguous copy, with zeros up to the `length`. A token's heads are contiguous already."""
    return torch.nn.functional.pad(values, (0, 0, 0, 0, 0, length - len(values))).contiguous()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if parts[1:] else parts[0]
