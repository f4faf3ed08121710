"""Reads pieces straight from a Hugging Face folder's safetensors files."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import UserError
from ..models.architecture import Architecture
from ..models.shards import tensor_shapes
from ..parallel.shards import Piece
from .hf_folder import SINGLE_WEIGHTS, WEIGHTS_INDEX, read_json_object, refuse_lfs_pointer

_FLOAT_TYPES = {"F64", "F32", "F16", "BF16"}


class HFWeights:
    """Opening reads only the files' headers, and refuses a folder that does not hold the config's model."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._folder = folder
        self._file_of: dict[str, Path] = {}
        self._shapes = tensor_shapes(architecture)
        embedding, head = f"{architecture.names.embedding}.weight", f"{architecture.names.head}.weight"
        allowed = {head: self._shapes[embedding], **self._shapes}
        for path in _weight_files(folder):
            self._add_file(path, allowed)
        # A tied matrix may be stored under either of its names, or under both.
        aliases = {embedding: [embedding, head]} if architecture.tied else {}
        self._stored_as = {
            name: [alias for alias in aliases.get(name, [name]) if alias in self._file_of] for name in self._shapes
        }
        if missing := [name for name, stored in self._stored_as.items() if not stored]:
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            tied = ", or set tie_word_embeddings in config.json if the model is tied" if missing == [head] else ""
            raise UserError(f"The weights in {folder} lack {missing[0]}{others}. Download the model again{tied}.")
        self.unused = [name for name in self._file_of if name not in allowed and not name.endswith(".inv_freq")]

    def read(self, piece: Piece) -> Tensor:
        first, *copies = self._stored_as[piece.name]
        value = self._read(first, piece.slices)
        for copy in copies:
            if not torch.equal(value.float(), self._read(copy, piece.slices).float()):
                raise UserError(
                    f"config.json in {self._folder} ties the head to the embedding, but the stored {copy} differs "
                    "from it. Set tie_word_embeddings to false."
                )
        return value

    def fingerprint(self) -> str:
        """Of one row of every tensor: quick, and enough to tell two trainings of a model apart."""
        digest = hashlib.sha256()
        for name, shape in self._shapes.items():
            middle = Piece.of(name, shape, range(shape[0] // 2, shape[0] // 2 + 1))
            digest.update(self._read(self._stored_as[name][0], middle.slices).float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def _read(self, name: str, slices: tuple[slice, ...]) -> Tensor:
        # Mapped anew each time, so that the pages of earlier pieces leave this process's memory.
        with safe_open(self._file_of[name], framework="pt") as file:
            value: Tensor = file.get_slice(name)[slices]
        return value

    def _add_file(self, path: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if not path.is_file():
            raise UserError(f"{path} is listed in {WEIGHTS_INDEX} but is missing. Download it again.")
        try:
            refuse_lfs_pointer(path)
            with safe_open(path, framework="pt") as file:
                names = file.keys()
                found = {name: (file.get_slice(name).get_shape(), file.get_slice(name).get_dtype()) for name in names}
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is cut off, damaged or unreadable ({error}). Download it again.") from None
        for name, (shape, dtype) in found.items():
            if name in self._file_of:
                raise UserError(f"{name} is in both {self._file_of[name]} and {path}. Download the model again.")
            if name in shapes and tuple(shape) != shapes[name]:
                raise UserError(
                    f"{name} in {path} has shape {shape}, but config.json implies {list(shapes[name])}. "
                    "Use the config that belongs to these weights."
                )
            if name in shapes and dtype not in _FLOAT_TYPES:
                raise UserError(f"{name} in {path} is quantised ({dtype}). Use the unquantised model.")
            self._file_of[name] = path


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_WEIGHTS).exists():
        return [folder / SINGLE_WEIGHTS]
    if not (folder / WEIGHTS_INDEX).exists():
        if any(folder.glob("pytorch_model*.bin")):
            raise UserError(f"{folder} has only .bin weights. Save it again as safetensors, with `save_pretrained`.")
        raise UserError(
            f"{folder} has no {SINGLE_WEIGHTS} and no {WEIGHTS_INDEX}. Download the weights, or set "
            "`train_from_scratch: true` for random ones."
        )
    weight_map = read_json_object(folder / WEIGHTS_INDEX).get("weight_map")
    names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise UserError(f"{folder / WEIGHTS_INDEX} must have a weight_map that names files in its own folder.")
    return [folder / name for name in names]
