"""The MLP's gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .fp8 import cast_made_rows
from .launch import blocks, launch

BLOCK = 1024


def swiglu(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, width)
    launch(_forward, tokens * blocks(width, BLOCK), (gate_up.contiguous(), output), (), (width, BLOCK))
    return output


def swiglu_backward(gate_up: Tensor, output_grad: Tensor) -> Tensor:
    tokens, width = output_grad.shape
    gate_up = gate_up.contiguous()
    result = torch.empty_like(gate_up)
    launch(_backward, tokens * blocks(width, BLOCK), (gate_up, output_grad.contiguous(), result), (), (width, BLOCK))
    return result


def swiglu_to_fp8(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    return cast_made_rows(_gated, gate_up, None, gate_up.shape[1] // 2, parts=1, is_input=True)


def swiglu_backward_to_fp8(gate_up: Tensor, output_grad: Tensor) -> tuple[Tensor, Tensor]:
    return cast_made_rows(_gradients, gate_up, output_grad, output_grad.shape[1], parts=2, is_input=False)


@triton.jit
def _gate_and_up(
    gate_up: tl.tensor, token: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at, inside = gate_up + token * (2 * WIDTH) + columns, columns < WIDTH
    return tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + WIDTH, inside, 0.0).to(tl.float32)


@triton.jit
def _gated(
    gate_up: tl.tensor, _: tl.tensor, token: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor]:
    gate, up = _gate_and_up(gate_up, token, columns, WIDTH)
    return ((gate * tl.sigmoid(gate) * up).to(gate_up.dtype.element_ty),)


@triton.jit
def _gradients(
    gate_up: tl.tensor, output_grad: tl.tensor, token: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    gate, up = _gate_and_up(gate_up, token, columns, WIDTH)
    sigmoid = tl.sigmoid(gate)
    common = tl.load(output_grad + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32) * sigmoid
    gate_grad = common * up * (1 + gate * (1 - sigmoid))
    return gate_grad.to(gate_up.dtype.element_ty), (common * gate).to(gate_up.dtype.element_ty)


@triton.jit
def _place(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's token and columns."""
    per_token = (WIDTH + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // per_token).to(tl.int64), tl.program_id(0) % per_token * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _forward(gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token, columns = _place(WIDTH, BLOCK)
    tl.store(output + token * WIDTH + columns, _gated(gate_up, None, token, columns, WIDTH)[0], columns < WIDTH)


@triton.jit
def _backward(
    gate_up: tl.tensor, output_grad: tl.tensor, result: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, columns = _place(WIDTH, BLOCK)
    gate_grad, up_grad = _gradients(gate_up, output_grad, token, columns, WIDTH)
    tl.store(result + token * (2 * WIDTH) + columns, gate_grad, columns < WIDTH)
    tl.store(result + token * (2 * WIDTH) + WIDTH + columns, up_grad, columns < WIDTH)
