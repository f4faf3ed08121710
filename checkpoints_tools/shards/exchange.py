"""Loads shards on all ranks together. What a rank's own disk lacks, a peer sends."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...errors import UserError
from ...parallel.comm.control import Control
from ...parallel.shards import Piece
from ..weights import Kind
from .reader import Chunk, ShardReader, describe_lacking


def check_ranks_have_all(shards: ShardReader, kinds: Collection[Kind], control: Control, name: str) -> None:
    """`name` names the shards in errors."""
    first, *others = control.gather(shards.lacking(kinds))
    if nowhere := {file: piece for file, piece in first.items() if all(file in theirs for theirs in others)}:
        raise UserError(
            f"{name} is not whole: {describe_lacking(nowhere)} is missing or cut off on every node. Copy it from the "
            "node that wrote it into the folder on any node of this job."
        )


def load_pieces(shards: ShardReader, wanted: Sequence[tuple[Kind, Piece, Tensor]], control: Control) -> None:
    """Fills each tensor with its piece. Some rank must have every file."""
    remote: list[tuple[Chunk, Piece, Tensor]] = []
    with control.together():
        for kind, piece, destination in wanted:
            for chunk, part in shards.parts(piece, kind):
                target = destination[part.slices_in(piece)]
                if chunk.file in shards.paths:
                    target.copy_(shards.read_part(chunk, part))
                else:
                    remote.append((chunk, part, target))
    with control.together():
        _exchange(shards, remote, control)


def _exchange(shards: ShardReader, remote: Sequence[tuple[Chunk, Piece, Tensor]], control: Control) -> None:
    """All ranks go through one list of transfers in one order, so the earliest that is left can always happen."""
    own = [[chunk.number, [[axis.start, axis.stop] for axis in part.box]] for chunk, part, _ in remote]
    requests = control.gather(own)
    files_by_rank = [set(files) for files in control.gather(list(shards.paths))]
    owners = {name: [rank for rank, has in enumerate(files_by_rank) if name in has] for name in shards.manifest.files}
    failure = None
    for turn, by_receiver in enumerate(itertools.zip_longest(*requests)):
        for receiver, request in enumerate(by_receiver):
            if request is None:
                continue
            chunk = shards.chunks[request[0]]
            sender = owners[chunk.file][receiver % len(owners[chunk.file])]
            if control.rank not in (sender, receiver):
                continue
            part = replace(chunk.piece, box=tuple(range(*ends) for ends in request[1]))
            dtype = shards.dtype_of(part.name)
            if control.rank == receiver:
                remote[turn][2].copy_(control.receive(part.shape, dtype, sender))
                continue
            try:
                value = shards.read_part(chunk, part)
            except UserError as error:  # the receiver is waiting, and learns of it when the list is done
                failure, value = failure or error, torch.zeros(part.shape, dtype=dtype)
            control.send(value, receiver)
    if failure:
        raise failure
