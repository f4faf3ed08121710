"""LoRA's update of one rank's part of a linear layer.

It needs no collective of its own. The matrix along the layer's split is split too, and the other is copied: each
copy gets a partial gradient, like any other.
"""

import functools
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .kernels import add_product, fused, product
from .sequence import TokenSplit
from .shards import Parameter, Piece


@dataclass(frozen=True)
class Branch:
    """One piece of `up`."""

    hidden: slice  # the rows of `down` that feed it
    rows: slice  # its own, in `up`
    outputs: slice  # the features of the layer that it adds to


@dataclass(frozen=True)
class LowRank:
    down: Parameter  # the A matrix of each module in the layer, stacked
    up: Parameter  # their B matrices
    branches: tuple[Branch, ...]
    scale: float
    dropout: float

    def forward(self, inputs: Tensor, output: Tensor, split: TokenSplit) -> Tensor:
        """Adds to `output`, and gives the hidden values that `backward` needs."""
        parts = [product(self._dropped(inputs, piece, split), self.down.data[rows].T) for piece, rows in self._masks]
        hidden = (torch.cat(parts, 1) if parts[1:] else parts[0]) * self.scale
        for branch in self.branches:
            add_product(output[:, branch.outputs], hidden[:, branch.hidden], self.up.data[branch.rows].T)
        return hidden

    def backward(self, output_grad: Tensor, input_grad: Tensor, split: TokenSplit) -> Tensor:
        """Adds to `input_grad`, and gives the gradient of `down`'s product."""
        hidden_grad = output_grad.new_zeros(len(output_grad), len(self.down.data))
        for branch in self.branches:
            add_product(hidden_grad[:, branch.hidden], output_grad[:, branch.outputs], self.up.data[branch.rows])
        hidden_grad *= self.scale
        if self.dropout:
            for piece, rows in self._masks:
                input_grad += self._dropped(product(hidden_grad[:, rows], self.down.data[rows]), piece, split)
        else:
            add_product(input_grad, hidden_grad, self.down.data)
        return hidden_grad

    def weight_gradients(
        self, inputs: Tensor, hidden: Tensor, hidden_grad: Tensor, output_grad: Tensor, split: TokenSplit
    ) -> None:
        for branch in self.branches:
            add_product(self.up.grad[branch.rows], output_grad[:, branch.outputs].T, hidden[:, branch.hidden])
        for piece, rows in self._masks:
            add_product(self.down.grad[rows], hidden_grad[:, rows].T, self._dropped(inputs, piece, split))
        self.up.on_gradient(self.up)
        self.down.on_gradient(self.down)

    @functools.cached_property
    def _masks(self) -> list[tuple[Piece, slice]]:
        """The rows of `down` that see the same input: with dropout each module's, and otherwise all."""
        return list(self.down.placed_pieces()) if self.dropout else [(self.down.pieces[0], slice(None))]

    def _dropped(self, values: Tensor, down: Piece, split: TokenSplit) -> Tensor:
        if not self.dropout or split.dropout_keys is None:
            return values
        return _drop(values, split.dropout_keys, _column_keys(down, values.device), self.dropout)


def random_keys(count: int, *seed: int) -> NDArray[np.int32]:
    return np.random.default_rng(seed).integers(-(2**31), 2**31, count, dtype=np.int32)


@functools.cache
def _column_keys(down: Piece, device: torch.device) -> Tensor:
    keys = random_keys(down.whole_shape[1], zlib.crc32(down.name.encode()))
    return torch.tensor(keys[down.slices[1]], device=device)


@fused
def _drop(values: Tensor, token_keys: Tensor, column_keys: Tensor, share: float) -> Tensor:
    """A hash of the token and the column decides, so no layout, grouping or recomputation changes the mask."""
    mixed = (token_keys[:, None] ^ column_keys) * 0x2C1B3C6D  # int32 wraps round
    mixed = (mixed ^ ((mixed >> 15) & 0x1FFFF)) * 0x297A2D39
    kept = mixed.float() >= (share - 0.5) * 2**32
    return torch.where(kept, values.float() / (1 - share), 0.0).to(values.dtype)
