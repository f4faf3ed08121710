"""Writes pieces into shard files, and describes those files for the manifest."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...parallel.shards import Piece
from ..tensor_files import TensorFileWriter, checksum, fill_files
from ..weights import Kind, Progress, in_bands, in_threads
from .manifest import ShardFile, StoredPiece


@dataclass(frozen=True)
class Share:
    """The pieces of one kind that one rank stores."""

    owner: str  # in the names of the files
    kind: Kind
    pieces: Sequence[Piece]
    wanted: bool = True  # or it is only described, as another node's


def write_shard_files(
    folder: Path,
    shares: Sequence[Share],
    read: Callable[[Piece, Kind], Tensor],
    dtype_of: Callable[[str], torch.dtype],
    on_progress: Progress = lambda done, total: None,
) -> dict[str, ShardFile]:
    """Large pieces are stored as several, since a reader must check all of a piece to use any of it."""

    def size_of(band: Piece) -> int:
        return band.size * dtype_of(band.name).itemsize

    files = {}
    writer_of: dict[tuple[Kind, Piece], TensorFileWriter] = {}  # only of the bands that are wanted
    for share in shares:
        for number, bands in enumerate(fill_files({band: size_of(band) for band in in_bands(share.pieces)}), 1):
            name = f"{share.kind}-{share.owner}{f'-part{number}' if number > 1 else ''}.safetensors"
            writer = TensorFileWriter({str(band): (band.shape, dtype_of(band.name)) for band in bands})
            files[name] = share.kind, bands, writer
            if share.wanted:
                writer.create(folder / name)
                writer_of |= {(share.kind, band): writer for band in bands}

    def copy(item: tuple[Kind, Piece]) -> int:
        kind, band = item
        value = read(band, kind).cpu().contiguous()
        if item in writer_of:
            writer_of[item].write(str(band), value)
        return checksum(value)

    items = [(kind, band) for kind, bands, _ in files.values() for band in bands]
    # Tensor by tensor, so that the source is read once and from front to back.
    items.sort(key=lambda item: (item[0], item[1].name, _start(item[1])))
    checksums = in_threads(copy, {(kind, band): size_of(band) for kind, band in items}, on_progress)
    return {
        name: _described(kind, {band: checksums[kind, band] for band in bands}, writer)
        for name, (kind, bands, writer) in files.items()
    }


def _described(kind: Kind, checksums: Mapping[Piece, int], writer: TensorFileWriter) -> ShardFile:
    pieces = tuple(
        StoredPiece(tensor=band.name, start=_start(band), shape=band.shape, crc32=crc32)
        for band, crc32 in checksums.items()
    )
    return ShardFile(kind=kind, bytes=writer.size, header_crc32=zlib.crc32(writer.header), pieces=pieces)


def _start(piece: Piece) -> tuple[int, ...]:
    return tuple(axis.start for axis in piece.box)
