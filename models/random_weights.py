"""Initial weights for training from scratch: a function of the seed and the place in the whole tensor alone."""

import functools
import hashlib
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ..parallel.shards import Piece
from .architecture import Architecture
from .shards import fullest_shard
from .tuning import FULL

# Each tile has its own seed, so a rank draws little more than it holds. Changing this changes every seed's weights.
TILE = 512


def random_piece(architecture: Architecture, seed: int, piece: Piece) -> Tensor:
    """The distribution is that of transformers: normal matrices, zero biases, norms of one, a zero padding row."""
    if initial := _own_rules(architecture).get(piece.name):
        return initial(torch.rand(piece.whole_shape, generator=_generator(seed, piece.name, ())))[piece.slices]
    if len(piece.shape) == 1:
        return torch.full(piece.shape, 0.0 if piece.name.endswith(".bias") else 1.0)
    values = torch.empty(piece.shape)

    def fill(corner: tuple[int, ...]) -> None:
        generator = _generator(seed, piece.name, corner)
        shape = [min(TILE, size - start) for size, start in zip(piece.whole_shape, corner, strict=True)]
        tile = torch.empty(shape).normal_(std=architecture.initial_deviation, generator=generator)
        in_piece, in_tile = [], []
        for axis, origin in zip(piece.box, corner, strict=True):
            start, stop = max(axis.start, origin), min(axis.stop, origin + TILE)
            in_piece.append(slice(start - axis.start, stop - axis.start))
            in_tile.append(slice(start - origin, stop - origin))
        values[tuple(in_piece)] = tile[tuple(in_tile)]

    corners = itertools.product(*(range(axis.start // TILE * TILE, axis.stop, TILE) for axis in piece.box))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(fill, corners))
    padding_id = architecture.padding_id
    if piece.name == f"{architecture.names.embedding}.weight" and padding_id is not None and padding_id in piece.rows:
        values[padding_id - piece.rows.start] = 0
    return values


def _generator(seed: int, name: str, corner: tuple[int, ...]) -> torch.Generator:
    digest = hashlib.sha256(f"{seed} {name} {corner}".encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


@functools.lru_cache(maxsize=2)
def _own_rules(architecture: Architecture) -> dict[str, Callable[[Tensor], Tensor]]:
    parameters = fullest_shard(architecture, 1, FULL).parameters()
    return {piece.name: each.initial for each in parameters for piece in each.pieces if each.initial}
