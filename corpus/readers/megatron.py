"""Maps a corpus in Megatron-LM's indexed format into memory: token ids in PREFIX.bin, their places in PREFIX.idx."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...checkpoints_tools.hf_folder import refuse_lfs_pointer
from ...errors import UserError

CHECKED_AT_ONCE = 2**20  # an index can hold billions of sequences

_SUFFIXES = (".bin", ".idx")
_MAGIC = b"MMIDIDX\x00\x00"
# The magic, the version, the ids' type, the number of sequences and that of document bounds. Then follow each
# sequence's length (int32), each one's byte offset (int64) and the bounds as sequence numbers (int64).
_HEADER = struct.Struct("<9sQBQQ")
_ID_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats


def megatron_prefix(path: Path) -> Path | None:
    """`path` is the prefix, the .bin or the .idx. One file is enough, so that `open_megatron` can name the other."""
    if path.exists():
        return path.with_suffix("") if path.suffix in _SUFFIXES and path.is_file() else None
    return path if any(file.is_file() for file in megatron_files(path)) else None


def megatron_files(prefix: Path) -> tuple[Path, ...]:
    return tuple(Path(f"{prefix}{suffix}") for suffix in _SUFFIXES)


def open_megatron(prefix: Path) -> tuple[NDArray[np.integer[Any]], NDArray[np.int64]]:
    """All ids in the file's own type, and where each document starts and then the end. A document may be empty."""
    tokens, index = megatron_files(prefix)
    try:
        refuse_lfs_pointer(tokens)
        refuse_lfs_pointer(index)
        id_type, offsets = _read_index(index)
        expected, size = int(offsets[-1]) * id_type.itemsize, tokens.stat().st_size
        if size != expected:
            raise UserError(
                f"{tokens} has {size} bytes, but {index.name} describes {expected}. "
                "It is cut off or belongs to another index: copy both files again."
            )
        return np.memmap(tokens, id_type, "r"), offsets
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or prefix}: {error.strerror}. "
            f"A Megatron corpus needs both {tokens.name} and {index.name}."
        ) from None
    except ValueError as error:
        raise UserError(
            f"{index} is not a usable Megatron index: {error}. "
            "Copy it again, or write it with Megatron-LM's tools/preprocess_data.py."
        ) from None


def _read_index(path: Path) -> tuple[np.dtype[Any], NDArray[np.int64]]:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise ValueError("it lacks the header of the `mmap` format")
    _, version, type_code, sequences, bound_count = _HEADER.unpack(header)
    if version != 1:
        raise ValueError(f"its version is {version}, not 1")
    if type_code not in _ID_TYPES:
        raise ValueError(f"its type code {type_code} is not that of integer token ids")
    expected, size = _HEADER.size + 12 * sequences + 8 * bound_count, path.stat().st_size
    if sequences and size == expected + sequences:
        raise ValueError("it has a mode for each sequence, as multimodal corpora do")
    if size != expected:
        raise ValueError(f"it has {size} bytes, but its header describes {expected}")
    id_type = np.dtype(_ID_TYPES[type_code])
    content = np.memmap(path, np.uint8, "r")
    lengths = np.frombuffer(content, "<i4", sequences, _HEADER.size)
    pointers = np.frombuffer(content, "<i8", sequences, _HEADER.size + 4 * sequences)
    bounds = np.frombuffer(content, "<i8", bound_count, _HEADER.size + 12 * sequences)
    if not (end := _end_of_sequences(lengths, pointers, id_type.itemsize)):
        raise ValueError("it holds no tokens")
    return id_type, _document_offsets(bounds, pointers, end, id_type.itemsize)


def _end_of_sequences(lengths: NDArray[np.int32], pointers: NDArray[np.int64], id_size: int) -> int:
    """In bytes. Each sequence must start where the one before it ends."""
    end = 0
    for first in range(0, len(lengths), CHECKED_AT_ONCE):
        sizes = lengths[first : first + CHECKED_AT_ONCE].astype(np.int64) * id_size
        ends = end + sizes.cumsum()
        if (wrong := (sizes < 0) | (pointers[first : first + CHECKED_AT_ONCE] != ends - sizes)).any():
            raise ValueError(f"the length or offset of sequence {first + int(wrong.argmax())} does not fit the others")
        end = int(ends[-1])
    return end


def _document_offsets(
    bounds: NDArray[np.int64], pointers: NDArray[np.int64], end: int, id_size: int
) -> NDArray[np.int64]:
    if not len(bounds) or bounds[0] != 0 or bounds[-1] != len(pointers) or (bounds[1:] < bounds[:-1]).any():
        raise ValueError("its documents do not cover its sequences in order")
    offsets = np.empty(len(bounds), np.int64)
    for first in range(0, len(bounds), CHECKED_AT_ONCE):
        part = bounds[first : first + CHECKED_AT_ONCE]
        starts = pointers[np.minimum(part, len(pointers) - 1)]
        offsets[first : first + CHECKED_AT_ONCE] = np.where(part < len(pointers), starts, end) // id_size
    return offsets
