"""Single files of tensors: mapped for reading, and written piece by piece."""

import errno
import json
import math
import os
import pickle
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import UserError
from ..parallel.partition import fill_in_order
from .hf_folder import refuse_lfs_pointer
from .weights import Item, dtype_name

FILE_BYTES = 2 * 10**9  # Linux refuses to map a file that is larger than the machine's memory
# Pages that were read count as this process's memory until their mapping ends.
MAPPED_BYTES = 2**28
HUGE_PAGE = 2**21

TYPE_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "bool": "BOOL",
}
_TYPE_NAMES = {code: name for name, code in TYPE_CODES.items()}

TensorSpecs = Mapping[str, tuple[tuple[int, ...], torch.dtype]]  # the shape and type, by key


def list_tensors(path: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and type of each tensor in a safetensors or .bin file. No values are read."""
    with _reading(path):
        refuse_lfs_pointer(path)
        if path.suffix == ".bin":
            return {key: (tuple(value.shape), dtype_name(value.dtype)) for key, value in _map_bin(path).items()}
        with safe_open(path, framework="pt") as file:
            slices = {key: file.get_slice(key) for key in list(file.keys())}
            codes = {key: (tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()}
    return {key: (shape, _TYPE_NAMES.get(code, code)) for key, (shape, code) in codes.items()}


def read_metadata(path: Path) -> dict[str, str]:
    if path.suffix == ".bin":
        return {}
    with _reading(path), safe_open(path, framework="pt") as file:
        return dict(file.metadata() or {})


class MappedFiles:
    """Gives views of the tensors in files, and maps the files anew now and then. Threads may share it."""

    def __init__(self) -> None:
        self._files: dict[Path, Callable[[str], Tensor]] = {}
        self._bytes_given = 0
        self._lock = threading.Lock()

    def view(self, path: Path, key: str, slices: tuple[slice, ...] = ()) -> Tensor:
        with self._lock, _reading(path):
            if self._bytes_given > MAPPED_BYTES:
                self._files, self._bytes_given = {}, 0
            if path not in self._files:
                pickled = path.suffix == ".bin"
                self._files[path] = _map_bin(path).__getitem__ if pickled else safe_open(path, "pt").get_tensor
            whole = self._files[path](key)
            # Some columns touch the pages of whole rows, and one byte can map a huge page.
            self._bytes_given += max(whole[slices[:1]].nbytes, HUGE_PAGE)
            return whole[slices]


class TensorFileWriter:
    """A safetensors file whose values come later, in any order. The library's writer needs them all in memory."""

    def __init__(self, specs: TensorSpecs, metadata: Mapping[str, str] | None = None) -> None:
        self._specs = specs
        self._offsets: dict[str, int] = {}
        entries: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
        end = 0
        # Wide types first, so that every tensor is aligned.
        for key, (shape, dtype) in sorted(specs.items(), key=lambda entry: -entry[1][1].itemsize):
            self._offsets[key], end = end, end + math.prod(shape) * dtype.itemsize
            code = TYPE_CODES[dtype_name(dtype)]
            entries[key] = {"dtype": code, "shape": shape, "data_offsets": [self._offsets[key], end]}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text
        self.size = len(self.header) + end

    def create(self, path: Path) -> None:
        self.path = path
        with path.open("xb") as file:
            file.write(self.header)

    def write(self, key: str, value: Tensor, start: Sequence[int] = ()) -> None:
        """Values that follow each other from that index on. They are rounded, and threads may write at once."""
        shape, dtype = self._specs[key]
        before = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(start))
        with self.path.open("r+b") as file:
            file.seek(len(self.header) + self._offsets[key] + before * dtype.itemsize)
            file.write(_bytes_of(value.to(dtype)))


def file_content(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """Of a safetensors file in fp32. The library's writer orders the metadata anew each time."""
    header = TensorFileWriter({key: (value.shape, torch.float32) for key, value in tensors.items()}, metadata).header
    return b"".join([header, *(_bytes_of(value.float()) for value in tensors.values())])


def fill_files(sizes: Mapping[Item, int], file_bytes: int | None = None) -> list[list[Item]]:
    return fill_in_order(sizes.items(), file_bytes or FILE_BYTES)


def checksum(value: Tensor) -> int:
    return zlib.crc32(_bytes_of(value))


def header_checksum(path: Path) -> int:
    with _reading(path), path.open("rb") as file:
        length = file.read(8)
        return zlib.crc32(length + file.read(min(int.from_bytes(length, "little"), os.fstat(file.fileno()).st_size)))


def _bytes_of(value: Tensor) -> memoryview:
    return value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _map_bin(path: Path) -> dict[str, Tensor]:
    if not zipfile.is_zipfile(path):
        raise UserError(
            f"{path} is cut off, or in the format of torch before 1.6, which cannot be mapped. Download it again, or "
            "save the model again as safetensors."
        )
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is damaged, or holds objects other than tensors, which could run code when loaded. Download it "
            "again or, if you trust it, save the model again as safetensors."
        ) from None
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{path} must hold only tensors by name. Save the model again with `save_pretrained`.")
    return {str(key): value.detach() for key, value in content.items()}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, RuntimeError, ValueError, EOFError) as error:
        if os.strerror(errno.ENOMEM) in str(error):
            raise UserError(
                f"{path} is too large to map in this machine's memory. Use a larger machine, add swap (which will not "
                "be used), or set vm.overcommit_memory to 1."
            ) from None
        raise UserError(f"{path} is cut off, damaged or unreadable ({error}). Download or copy it again.") from None
