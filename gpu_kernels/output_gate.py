"""The gates on the outputs of attention and DeltaNet. A program takes all heads of one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, power_of_two, warps_for


def gate_heads(heads: Tensor, gates: Tensor, norm: Tensor | None, epsilon: float) -> Tensor:
    (tokens, count, size), output = heads.shape, heads.new_empty(heads.shape)
    tensors = (heads.contiguous(), gates, norm, output)
    launch(_gate, tokens, tensors, (), (epsilon, *_sizes(gates)), warps_for(count * size))
    return output.flatten(1)


def gate_heads_backward(
    heads: Tensor, gates: Tensor, norm: Tensor | None, epsilon: float, output_grad: Tensor, gates_grad: Tensor
) -> tuple[Tensor, Tensor | None]:
    """`gates_grad` has the strides of `gates`."""
    (tokens, count, size), heads_grad = heads.shape, heads.new_empty(heads.shape)
    parts = None if norm is None else heads.new_empty(tokens, size, dtype=torch.float32)
    tensors = (heads.contiguous(), gates, norm, output_grad.contiguous(), heads_grad, gates_grad, parts)
    launch(_back_through_gate, tokens, tensors, (), (epsilon, *_sizes(gates)), warps_for(count * size))
    return heads_grad, None if parts is None else parts.sum(0)


def _sizes(gates: Tensor) -> tuple[int, ...]:
    return *gates.stride()[:2], *gates.shape[1:], *map(power_of_two, gates.shape[1:])


@triton.jit
def _place(
    STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A head's channels, this program's offsets in the heads and in the gates, and which of those exist."""
    token, heads, channels = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, HEAD_BLOCK)[:, None],
        tl.arange(0, BLOCK)[None, :],
    )
    at, gate_at = (token * HEADS + heads) * SIZE + channels, token * STRIDE + heads * HEAD_STRIDE + channels
    return channels, at, gate_at, (heads < HEADS) & (channels < SIZE)


@triton.jit
def _gate(
    heads: tl.tensor,
    gates: tl.tensor,
    norm: tl.tensor,
    output: tl.tensor,
    EPSILON: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channels, at, gate_at, inside = _place(STRIDE, HEAD_STRIDE, HEADS, SIZE, HEAD_BLOCK, BLOCK)
    x, gate = tl.load(heads + at, inside, 0.0).to(tl.float32), tl.load(gates + gate_at, inside, 0.0).to(tl.float32)
    if norm is not None:
        gain = tl.load(norm + channels, channels < SIZE, 0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPSILON) * gain * gate
    tl.store(output + at, x * tl.sigmoid(gate), inside)


@triton.jit
def _back_through_gate(
    heads: tl.tensor,
    gates: tl.tensor,
    norm: tl.tensor,
    output_grad: tl.tensor,
    heads_grad: tl.tensor,
    gates_grad: tl.tensor,
    parts: tl.tensor,
    EPSILON: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channels, at, gate_at, inside = _place(STRIDE, HEAD_STRIDE, HEADS, SIZE, HEAD_BLOCK, BLOCK)
    x, gate = tl.load(heads + at, inside, 0.0).to(tl.float32), tl.load(gates + gate_at, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    common = tl.load(output_grad + at, inside, 0.0).to(tl.float32) * sigmoid
    if norm is None:
        tl.store(gates_grad + gate_at, common * x * (1 - sigmoid), inside)
        tl.store(heads_grad + at, common, inside)
    else:
        gain = tl.load(norm + channels, channels < SIZE, 0.0).to(tl.float32)
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPSILON)
        unit, unit_grad = x * factor, common * gate * gain
        tl.store(gates_grad + gate_at, common * unit * gain * (1 + gate * (1 - sigmoid)), inside)
        tl.store(
            heads_grad + at, (unit_grad - unit * (tl.sum(unit_grad * unit, 1, keep_dims=True) / SIZE)) * factor, inside
        )
        gain_grad = tl.sum(common * gate * unit, 0, keep_dims=True)
        tl.store(parts + tl.program_id(0).to(tl.int64) * SIZE + channels, gain_grad, channels < SIZE)
