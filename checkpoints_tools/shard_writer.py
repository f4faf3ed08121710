"""Writes pieces into shard files, and describes those files for the manifest."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..parallel.shards import Piece
from .manifest import ShardFile, StoredPiece
from .tensor_files import TensorFileWriter, checksum
from .weights import Kind, Progress, in_bands, in_threads


@dataclass(frozen=True)
class PlannedFile:
    name: str
    kind: Kind
    pieces: Sequence[Piece]
    wanted: bool = True  # or it is only described, as another node's file


def write_shard_files(
    folder: Path,
    files: Sequence[PlannedFile],
    read: Callable[[Piece, Kind], Tensor],
    dtype_of: Callable[[str], torch.dtype],
    on_progress: Progress = lambda done, total: None,
) -> dict[str, ShardFile]:
    """Large pieces are stored as several, since a reader must check all of a piece to use any of it."""
    planned = {file.name: file for file in files if file.pieces}
    bands = {name: in_bands(file.pieces) for name, file in planned.items()}
    writers = {
        name: TensorFileWriter({str(band): (band.shape, dtype_of(band.name)) for band in bands[name]})
        for name in planned
    }
    for name, file in planned.items():
        if file.wanted:
            writers[name].create(folder / name)

    def copy(place: tuple[str, Piece]) -> int:
        name, band = place
        value = read(band, planned[name].kind).cpu().contiguous()
        if planned[name].wanted:
            writers[name].write(str(band), value)
        return checksum(value)

    # Tensor by tensor, so that the source is read once and from front to back.
    places = sorted(
        ((name, band) for name in planned for band in bands[name]),
        key=lambda place: (planned[place[0]].kind, place[1].name, _start(place[1])),
    )
    sizes = {(name, band): band.size * dtype_of(band.name).itemsize for name, band in places}
    checksums = in_threads(copy, sizes, on_progress)
    return {name: _described(file, bands[name], writers[name], checksums) for name, file in planned.items()}


def _described(
    file: PlannedFile, bands: Sequence[Piece], writer: TensorFileWriter, checksums: Mapping[tuple[str, Piece], int]
) -> ShardFile:
    pieces = tuple(
        StoredPiece(tensor=band.name, start=_start(band), shape=band.shape, crc32=checksums[file.name, band])
        for band in bands
    )
    return ShardFile(kind=file.kind, bytes=writer.size, header_crc32=zlib.crc32(writer.header), pieces=pieces)


def _start(piece: Piece) -> tuple[int, ...]:
    return tuple(axis.start for axis in piece.box)
