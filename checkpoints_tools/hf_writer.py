"""Writes the files of a Hugging Face model, piece by piece."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..parallel.shards import Piece
from .hf_folder import CONFIG, SINGLE_WEIGHTS, WEIGHTS_INDEX
from .tensor_files import FileLayout, TensorFileWriter, fill_files
from .weights import SourceTensor, dtype_name, dtype_named

# What transformers would load from an earlier model, beside or in place of the new one's files.
_LOADED_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors|merges\.txt|tokenizer\.model|qwen\.tiktoken|chat_template\.jinja"
    r"|(model\.safetensors\.index|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab"
    r"|chat_template|(video_)?preprocessor_config|processor_config)\.json"
)


def holds_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin"))


def earlier_model_files(folder: Path) -> list[str]:
    """What must go when another model is written into the folder."""
    return (
        [path.name for path in folder.iterdir() if _LOADED_FILE.fullmatch(path.name)] if holds_weights(folder) else []
    )


def with_dtype(companions: Mapping[str, bytes], dtype: torch.dtype) -> dict[str, bytes]:
    values = json.loads(companions[CONFIG])
    for key in [key for key in ("dtype", "torch_dtype") if key in values] or ["dtype"]:
        values[key] = dtype_name(dtype)
    for part in _parts(values):
        part |= {key: dtype_name(dtype) for key in ("dtype", "torch_dtype") if key in part}
    return {**companions, CONFIG: (json.dumps(values, indent=2) + "\n").encode()}


def untied(companions: Mapping[str, bytes]) -> dict[str, bytes]:
    values = json.loads(companions[CONFIG]) | {"tie_word_embeddings": False}
    for part in _parts(values):
        part.pop("tie_word_embeddings", None)
    return {**companions, CONFIG: (json.dumps(values, indent=2) + "\n").encode()}


def _parts(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of a vision model may repeat a key of the whole."""
    return [part for key in ("text_config", "vision_config") if isinstance(part := config.get(key), dict)]


class HFWriter:
    """Fills an empty folder. Every row of every tensor must then be given to `write`."""

    def __init__(
        self,
        folder: Path,
        tensors: Mapping[str, SourceTensor],
        companions: Mapping[str, bytes],
        file_bytes: int | None = None,
    ) -> None:
        self._tensors = tensors
        self._file_of: dict[str, TensorFileWriter] = {}
        for name, content in companions.items():
            (folder / name).write_bytes(content)
        layouts = _in_files(tensors, file_bytes)
        weight_map, total_size = {}, 0
        for number, layout in enumerate(layouts, 1):
            name = f"model-{number:05}-of-{len(layouts):05}.safetensors" if layouts[1:] else SINGLE_WEIGHTS
            file = TensorFileWriter(layout)
            file.create(folder / name)
            self._file_of.update(dict.fromkeys(layout, file))
            weight_map.update(dict.fromkeys(layout, name))
            total_size += file.size - len(file.header)
        if layouts[1:]:
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")

    def write(self, rows: Piece, value: Tensor) -> None:
        for name in self._tensors[rows.name].names:
            self._file_of[name].write(name, value, rows.rows.start if rows.box else 0)


def _in_files(tensors: Mapping[str, SourceTensor], file_bytes: int | None) -> list[FileLayout]:
    layout = {name: (tensor.shape, dtype_named(tensor.dtype)) for tensor in tensors.values() for name in tensor.names}
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in layout.items()}
    return [{name: layout[name] for name in names} for names in fill_files(sizes, file_bytes)]
