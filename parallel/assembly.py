"""Brings the whole tensors of a sharded model to one rank, one at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .control import Control
from .mesh import Mesh
from .shards import Holders, Parameter, Piece


def assemble_on_rank_zero(
    parameters: Sequence[Parameter], holders: Holders, mesh: Mesh, control: Control
) -> Iterator[tuple[str, Tensor]]:
    """Yields every named tensor on rank 0 and nothing elsewhere. Every rank must run it to its end."""
    local = {piece: parameter.data[rows] for parameter in parameters for piece, rows in parameter.placed_pieces()}
    dtype = parameters[0].data.dtype
    _, replica = mesh.layout.place_of(0)
    by_name: defaultdict[str, list[Piece]] = defaultdict(list)
    for piece in holders:
        by_name[piece.name].append(piece)

    for name, pieces in by_name.items():
        senders = {piece: mesh.layout.rank_at(holders[piece][0], replica) for piece in pieces}
        if mesh.rank == 0:
            whole = torch.empty(pieces[0].whole_shape, dtype=dtype)
            for piece, sender in senders.items():
                whole[piece.slices].copy_(local[piece] if sender == 0 else control.receive(piece.shape, dtype, sender))
            yield name, whole
        else:
            for piece, sender in senders.items():
                if sender == mesh.rank:
                    control.send(local[piece], 0)
