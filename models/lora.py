"""LoRA's matrices: how they follow the split of the weight that they adapt, and their first values."""

import zlib

import numpy as np
import torch
from torch import Tensor

from ..parallel.shards import Parameter, Piece
from ..parallel.tensor.low_rank import Branch, LowRank
from .tuning import DOWN, UP, Lora


def adapter_for(weight: Parameter, lora: Lora | None) -> LowRank | None:
    """A holds the weight's columns, and B its rows. Projections that are stored as one module share one A."""
    if lora is None:
        return None
    downs: dict[str, Piece] = {}
    ups, branches, first_row = [], [], 0
    for piece, outputs in weight.placed_pieces():
        module, (height, width), (rows, columns) = piece.name.removesuffix(".weight"), piece.whole_shape, piece.box
        if module in lora.modules:
            downs.setdefault(module, Piece.of(module + DOWN, (lora.rank, width), columns=columns))
            ups.append(Piece.of(module + UP, (height, lora.rank), rows))
            start = list(downs).index(module) * lora.rank
            branches.append(Branch(slice(start, start + lora.rank), slice(first_row, first_row + len(rows)), outputs))
            first_row += len(rows)
    if not downs:
        return None
    down, up = Parameter(tuple(downs.values())), Parameter(tuple(ups))
    return LowRank(down, up, weight.shape[0], tuple(branches), lora.scale, lora.dropout)


def initial_piece(seed: int, piece: Piece) -> Tensor:
    """PEFT's distribution, as a function of the seed and the place in the whole matrix alone. It changes no output."""
    if piece.name.endswith(UP):
        return torch.zeros(piece.shape)
    bound = piece.whole_shape[1] ** -0.5
    whole = np.random.default_rng([seed, zlib.crc32(piece.name.encode())]).uniform(-bound, bound, piece.whole_shape)
    return torch.tensor(whole[piece.slices], dtype=torch.float32)
