"""The MLP's gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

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


@triton.jit
def _place(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's offsets in the gates and in the output, and which of them exist."""
    per_token = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // per_token).to(tl.int64)
    columns = tl.program_id(0) % per_token * BLOCK + tl.arange(0, BLOCK)
    return token * (2 * WIDTH) + columns, token * WIDTH + columns, columns < WIDTH


@triton.jit
def _forward(gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    gates, outputs, inside = _place(WIDTH, BLOCK)
    gate = tl.load(gate_up + gates, inside).to(tl.float32)
    up = tl.load(gate_up + gates + WIDTH, inside).to(tl.float32)
    tl.store(output + outputs, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _backward(
    gate_up: tl.tensor, output_grad: tl.tensor, result: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    gates, outputs, inside = _place(WIDTH, BLOCK)
    gate = tl.load(gate_up + gates, inside).to(tl.float32)
    up = tl.load(gate_up + gates + WIDTH, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    common = tl.load(output_grad + outputs, inside).to(tl.float32) * sigmoid
    tl.store(result + gates, common * up * (1 + gate * (1 - sigmoid)), inside)
    tl.store(result + gates + WIDTH, common * gate, inside)
