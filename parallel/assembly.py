"""Brings the whole tensors of a sharded model to one rank, a band of rows at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .comm.control import Control
from .shards import Piece

BAND_ELEMENTS = 2**25


def gather_bands(held: Mapping[Piece, Tensor], dtype: torch.dtype, control: Control) -> Iterator[tuple[Piece, Tensor]]:
    """Yields every tensor's bands in order on rank 0 and nothing elsewhere. Every rank must run it to its end.

    Over all ranks, `held` has each element once.
    """
    own = [[piece.name, piece.whole_shape, [[axis.start, axis.stop] for axis in piece.box]] for piece in held]
    senders: defaultdict[str, dict[Piece, int]] = defaultdict(dict)
    for rank, pieces in enumerate(control.gather(own)):
        for name, shape, box in pieces:
            senders[name][Piece(name, tuple(shape), tuple(range(*ends) for ends in box))] = rank

    for name, sender_of in senders.items():
        for band in Piece.of(name, next(iter(sender_of)).whole_shape).bands(BAND_ELEMENTS):
            value = torch.empty(band.shape if control.rank == 0 else 0, dtype=dtype)
            for piece, sender in sender_of.items():
                if not (part := piece.overlap(band)).size:
                    continue
                if sender == control.rank == 0:
                    value[part.slices_in(band)].copy_(held[piece][part.slices_in(piece)])
                elif sender == control.rank:
                    control.send(held[piece][part.slices_in(piece)], 0)
                elif control.rank == 0:
                    value[part.slices_in(band)] = control.receive(part.shape, dtype, sender)
            if control.rank == 0:
                yield band, value
