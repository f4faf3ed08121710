"""LoRA's dropout, whose mask is a hash of the token and the column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import blocks, launch

BLOCK = 1024


def drop(values: Tensor, token_keys: Tensor, column_keys: Tensor, share: float) -> Tensor:
    tokens, width = values.shape
    values = values.contiguous()
    output = torch.empty_like(values)
    launch(_drop, tokens * blocks(width, BLOCK), (values, token_keys, column_keys, output), (), (share, width, BLOCK))
    return output


@triton.jit
def _drop(
    values: tl.tensor,
    token_keys: tl.tensor,
    column_keys: tl.tensor,
    output: tl.tensor,
    SHARE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    per_token = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // per_token).to(tl.int64)
    columns = tl.program_id(0) % per_token * BLOCK + tl.arange(0, BLOCK)
    at, inside = token * WIDTH + columns, columns < WIDTH
    mixed = (tl.load(token_keys + token) ^ tl.load(column_keys + columns, inside)) * 0x2C1B3C6D
    mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF)) * 0x297A2D39
    kept = mixed.to(tl.float32) >= (SHARE - 0.5) * 4294967296.0
    tl.store(output + at, tl.where(kept, tl.load(values + at, inside).to(tl.float32) / (1 - SHARE), 0.0), inside)
