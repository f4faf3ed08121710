"""Compares every byte of the nodes' copies of a Hugging Face model. Shards need none of this: they have checksums."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch

from ...checkpoints_tools.hf_reader import HFWeights
from ...checkpoints_tools.weights import in_bands
from ...corpus.batches.cache import cached_folder
from ...errors import UserError
from ...parallel.shards import Piece
from ...runtime.display import Display
from ...runtime.world import World
from ..engine.loading import Base

BYTES_WORTH_A_NOTICE = 2**30


def check_same_weight_files(world: World, base: Base | None, display: Display) -> None:
    """All ranks call it together. Each node reads its copy once, and remembers the result until the files change."""
    weights = base.weights if base else None
    if not isinstance(weights, HFWeights) or len(world.cluster.node_sizes) == 1:
        return
    control, node_of_rank = world.control, world.cluster.node_of_rank
    stats = [path.stat() for path in weights.paths]
    identities = control.gather([[stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in stats])
    if all(identity == identities[0] for identity in identities):  # a shared disk
        return
    share = sorted(weights.tensors)[node_of_rank[: control.rank].count(world.node) :: world.local_size]

    def read(_: object) -> dict[str, Any]:
        if sum(stat.st_size for stat in stats) > BYTES_WORTH_A_NOTICE:
            display.say("Reading the model once, to compare it with the other nodes' copies")
        return {"checksums": _checksums(weights, share)}

    with control.together():
        own = cached_folder(weights.paths, ["checksums", share], read)[1]["checksums"]
    first_seen: dict[str, tuple[int, int]] = {}
    for rank, checksums in enumerate(control.gather(own)):
        for tensor, checksum in checksums.items():
            other, expected = first_seen.setdefault(tensor, (rank, checksum))
            if checksum != expected:
                raise UserError(
                    f"The weight {tensor} on node {node_of_rank[rank]} differs from node {node_of_rank[other]}'s, so "
                    "one copy of the model is damaged or edited. Download or copy it again.",
                    rank,
                )


def _checksums(weights: HFWeights, names: Sequence[str]) -> dict[str, int]:
    """By name and type, as nodes may store the same values in different types."""
    checksums = {}
    for name in names:
        tensor, checksum = weights.tensors[name], 0
        for band in in_bands([Piece.of(name, tensor.shape)]):
            checksum = zlib.crc32(weights.read(band).contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
        checksums[f"{name} ({tensor.dtype})"] = checksum
    return checksums
