"""An expert's gate, times the router's weight. The number of rows is read from the GPU's memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, launch, multiprocessors

ROWS, COLUMNS = 8, 256
PROGRAMS_A_MULTIPROCESSOR = 64


def weighted_swiglu(gate_up: Tensor, weights: Tensor, count: Tensor | None) -> Tensor:
    output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    tensors = (gate_up, weights, count, output)
    launch(_weighted, _programs(output), tensors, (len(output),), (output.shape[1], ROWS, COLUMNS))
    return output


def weighted_swiglu_backward(
    kept: Tensor, gate_up: Tensor, weights: Tensor, count: Tensor | None, output_grad: Tensor
) -> Tensor:
    assert len(kept) % ROWS == 0 or len(kept) == len(gate_up)
    weights_grad = torch.empty_like(weights)
    tensors = (kept if len(kept) else gate_up, gate_up, weights, count, output_grad, weights_grad)
    counts, constants = (len(gate_up), len(kept)), (output_grad.shape[1], ROWS, COLUMNS)
    launch(_weighted_back, _programs(gate_up), tensors, counts, constants)
    return weights_grad


def _programs(values: Tensor) -> int:
    return min(blocks(len(values), ROWS), PROGRAMS_A_MULTIPROCESSOR * multiprocessors(values.device))


@triton.jit(do_not_specialize=["most"])
def _weighted(
    gate_up: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    output: tl.tensor,
    most: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    end = most if count is None else tl.load(count)
    for first in range(tl.program_id(0) * ROWS, end, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        weight = tl.load(weights + rows, rows < end)
        for start in range(0, WIDTH, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            gates, inside = gate_up + rows * (2 * WIDTH) + columns, (rows < end) & (columns < WIDTH)
            gate, up = tl.load(gates, inside).to(tl.float32), tl.load(gates + WIDTH, inside).to(tl.float32)
            tl.store(output + rows * WIDTH + columns, gate * tl.sigmoid(gate) * up * weight, inside)


@triton.jit(do_not_specialize=["most", "kept_rows"])
def _weighted_back(
    kept: tl.tensor,
    gate_up: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    output_grad: tl.tensor,
    weights_grad: tl.tensor,
    most: tl.tensor,
    kept_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    end = most if count is None else tl.load(count)
    for first in range(tl.program_id(0) * ROWS, end, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        weight, source = tl.load(weights + rows, rows < end), kept if first < kept_rows else gate_up
        weight_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            gates, outputs = rows * (2 * WIDTH) + columns, output_grad + rows * WIDTH + columns
            inside = (rows < end) & (columns < WIDTH)
            gate = tl.load(source + gates, inside, 0.0).to(tl.float32)
            up = tl.load(source + gates + WIDTH, inside, 0.0).to(tl.float32)
            sigmoid, gradient = tl.sigmoid(gate), tl.load(outputs, inside, 0.0).to(tl.float32)
            common, unweighted = gradient * weight * sigmoid, gate * sigmoid * up
            weight_grad += gradient * unweighted
            tl.store(gate_up + gates, common * up * (1 + gate * (1 - sigmoid)), inside)
            tl.store(gate_up + gates + WIDTH, common * gate, inside)
            tl.store(outputs, unweighted * weight, inside)
        tl.store(weights_grad + rows, tl.sum(weight_grad, 1, keep_dims=True), rows < end)
