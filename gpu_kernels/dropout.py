"""LoRA's dropout, whose mask is a hash of the token and the column."""

import bisect
import functools

import numpy as np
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
    constants = (share, least_kept(share), width, BLOCK)
    launch(_drop, tokens * blocks(width, BLOCK), (values, token_keys, column_keys, output), (), constants)
    return output


@functools.cache
def least_kept(share: float) -> int:
    """The plain `drop` compares hashes in fp32. This integer parts them alike, and saves a slow conversion."""
    hashes = range(-(2**31), 2**31)
    return hashes[bisect.bisect_left(hashes, np.float32((share - 0.5) * 2**32), key=np.float32)]


@triton.jit
def kept(token_keys: tl.tensor, column_keys: tl.tensor, LEAST_KEPT: tl.constexpr) -> tl.tensor:
    mixed = (token_keys ^ column_keys) * 0x2C1B3C6D
    return (mixed ^ ((mixed >> 15) & 0x1FFFF)) * 0x297A2D39 >= LEAST_KEPT


@triton.jit
def _drop(
    values: tl.tensor,
    token_keys: tl.tensor,
    column_keys: tl.tensor,
    output: tl.tensor,
    SHARE: tl.constexpr,
    LEAST_KEPT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    per_token = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // per_token).to(tl.int64)
    columns = tl.program_id(0) % per_token * BLOCK + tl.arange(0, BLOCK)
    at, inside = token * WIDTH + columns, columns < WIDTH
    stays = kept(tl.load(token_keys + token), tl.load(column_keys + columns, inside), LEAST_KEPT)
    tl.store(output + at, tl.where(stays, tl.load(values + at, inside).to(tl.float32) / (1 - SHARE), 0.0), inside)
