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


@dataclass(frozen=True, eq=False)
class _File:
    share: Share
    bands: Sequence[Piece]
    writer: TensorFileWriter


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
    for share in shares:
        for number, bands in enumerate(fill_files({band: size_of(band) for band in in_bands(share.pieces)}), 1):
            name = f"{share.kind}-{share.owner}{f'-part{number}' if number > 1 else ''}.safetensors"
            layout = {str(band): (band.shape, dtype_of(band.name)) for band in bands}
            files[name] = _File(share, bands, TensorFileWriter(layout))
            if share.wanted:
                files[name].writer.create(folder / name)

    def copy(place: tuple[_File, Piece]) -> int:
        file, band = place
        value = read(band, file.share.kind).cpu().contiguous()
        if file.share.wanted:
            file.writer.write(str(band), value)
        return checksum(value)

    # Tensor by tensor, so that the source is read once and from front to back.
    places = sorted(
        ((file, band) for file in files.values() for band in file.bands),
        key=lambda place: (place[0].share.kind, place[1].name, _start(place[1])),
    )
    checksums = in_threads(copy, {(file, band): size_of(band) for file, band in places}, on_progress)
    return {name: _described(file, checksums) for name, file in files.items()}


def _described(file: _File, checksums: Mapping[tuple[_File, Piece], int]) -> ShardFile:
    pieces = tuple(
        StoredPiece(tensor=band.name, start=_start(band), shape=band.shape, crc32=checksums[file, band])
        for band in file.bands
    )
    header_crc32 = zlib.crc32(file.writer.header)
    return ShardFile(kind=file.share.kind, bytes=file.writer.size, header_crc32=header_crc32, pieces=pieces)


def _start(piece: Piece) -> tuple[int, ...]:
    return tuple(axis.start for axis in piece.box)
