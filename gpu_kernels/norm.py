"""RMSNorm, with the sum into the residual stream in the same pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .fp8 import encoded, new_codes, scale_for
from .launch import launch, multiprocessors, power_of_two, warps_for


def add_and_norm(stream: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    normed = stream.new_empty(stream.shape)
    return _add_and_norm(stream, update, weight, epsilon, normed, None), normed


def add_and_norm_to_fp8(
    stream: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    codes, scales = new_codes(stream, stream.shape[1])
    return _add_and_norm(stream, update, weight, epsilon, codes, scales), codes, scales


def norm_backward(
    stream: Tensor, weight: Tensor, epsilon: float, normed_grad: Tensor, stream_grad: Tensor | None, trains: bool
) -> tuple[Tensor, Tensor | None]:
    tokens, width = stream.shape
    stream, normed_grad = stream.contiguous(), normed_grad.contiguous()
    stream_grad = None if stream_grad is None else stream_grad.contiguous()
    # Each program sums the weight's gradient over its own tokens, so the order of the sum is fixed.
    programs = min(tokens, 2 * multiprocessors(stream.device)) if trains else tokens
    parts = stream.new_empty(programs, width, dtype=torch.float32) if trains else None
    result, constants = torch.empty_like(stream), (epsilon, width, power_of_two(width))
    tensors = (stream, weight, normed_grad, stream_grad, result, parts)
    launch(_backward, programs, tensors, (tokens,), constants, warps_for(width))
    return result, None if parts is None else parts.sum(0)


def _add_and_norm(
    stream: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, normed: Tensor, scales: Tensor | None
) -> Tensor:
    (tokens, width), stream = stream.shape, stream.contiguous()
    total, update = (stream, None) if update is None else (torch.empty_like(stream), update.contiguous())
    constants = (epsilon, width, power_of_two(width))
    launch(_forward, tokens, (stream, update, weight, total, normed, scales), (), constants, warps_for(width))
    return total


@triton.jit
def _forward(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(stream + at, inside, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(total + at, x, inside)
    x = x.to(tl.float32)
    unit = x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPSILON)
    result = (unit * tl.load(weight + columns, inside, 0.0).to(tl.float32)).to(stream.dtype.element_ty)
    if scales is not None:
        scale, inverse = scale_for(tl.max(tl.abs(result.to(tl.float32))), True)
        tl.store(scales + tl.program_id(0), scale)
        result = encoded(result.to(tl.float32) * inverse)
    tl.store(normed + at, result, inside)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    stream: tl.tensor,
    weight: tl.tensor,
    normed_grad: tl.tensor,
    stream_grad: tl.tensor,
    result: tl.tensor,
    weight_grad_parts: tl.tensor,
    tokens: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, token = columns < WIDTH, tl.program_id(0)
    gain, weight_grad = tl.load(weight + columns, inside, 0.0), tl.zeros([BLOCK], tl.float32)
    while token < tokens:
        at = token.to(tl.int64) * WIDTH + columns
        x = tl.load(stream + at, inside, 0.0).to(tl.float32)
        output_grad = tl.load(normed_grad + at, inside, 0.0).to(tl.float32)
        if stream_grad is not None:
            passing = tl.load(stream_grad + at, inside, 0.0)
        factor = tl.rsqrt(tl.sum(x * x) / WIDTH + EPSILON)
        unit, unit_grad = x * factor, output_grad * gain.to(tl.float32)
        weight_grad += output_grad * unit
        gradient = (unit_grad - unit * (tl.sum(unit_grad * unit) / WIDTH)) * factor
        if stream_grad is not None:
            gradient += passing.to(tl.float32)
        tl.store(result + at, gradient, inside)
        token += tl.num_programs(0)
    if weight_grad_parts is not None:
        tl.store(weight_grad_parts + tl.program_id(0) * WIDTH + columns, weight_grad, inside)
