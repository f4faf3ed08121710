"""Brings the whole tensors of a sharded model to one rank, one at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .comm.control import Control
from .shards import Piece


def gather_whole(held: Mapping[Piece, Tensor], dtype: torch.dtype, control: Control) -> Iterator[tuple[str, Tensor]]:
    """Yields every named tensor on rank 0 and nothing elsewhere. Every rank must run it to its end.

    Over all ranks, `held` has each element once.
    """
    own = [[piece.name, piece.whole_shape, [[axis.start, axis.stop] for axis in piece.box]] for piece in held]
    senders: defaultdict[str, dict[Piece, int]] = defaultdict(dict)
    for rank, pieces in enumerate(control.gather(own)):
        for name, shape, box in pieces:
            senders[name][Piece(name, tuple(shape), tuple(range(*ends) for ends in box))] = rank

    for name, sender_of in senders.items():
        if control.rank == 0:
            whole = torch.empty(next(iter(sender_of)).whole_shape, dtype=dtype)
            for piece, sender in sender_of.items():
                whole[piece.slices].copy_(held[piece] if sender == 0 else control.receive(piece.shape, dtype, sender))
            yield name, whole
        else:
            for piece, sender in sender_of.items():
                if sender == control.rank:
                    control.send(held[piece], 0)
