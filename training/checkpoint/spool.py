"""Values in a file without a name. They take no memory, outlive their source, and leave nothing behind after a kill."""

import os
import tempfile
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from ...parallel.shards import Piece


class Spool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._places: dict[Piece, tuple[int, torch.dtype]] = {}

    @property
    def bands(self) -> list[Piece]:
        return list(self._places)

    def add(self, band: Piece, value: Tensor) -> None:
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._places[band] = self._file.tell(), value.dtype
        self._file.write(value.view(-1).view(torch.uint8).numpy().data)
        self._file.flush()

    def read(self, band: Piece) -> Tensor:
        """Threads may read at once."""
        assert self._file is not None
        offset, dtype = self._places[band]
        content = os.pread(self._file.fileno(), band.size * dtype.itemsize, offset)
        return torch.frombuffer(bytearray(content), dtype=dtype).view(band.shape)
