"""Writes a Hugging Face folder from a stream of tensors."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from .hf_folder import CONFIG, SINGLE_WEIGHTS, WEIGHTS_INDEX

FILE_BYTES = 2 * 10**9  # one file is in memory at a time

# What transformers would load from an earlier model, beside or in place of the new one's files.
_LOADED_FILE = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors|merges\.txt|tokenizer\.model|chat_template\.jinja|(model\.safetensors\.index"
    r"|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json"
)


def holds_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin"))


def write_hf_folder(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype, companions: Mapping[str, bytes]
) -> None:
    """An earlier model in `folder` is replaced only once all of the new one is on disk."""
    earlier = [path for path in folder.iterdir() if _LOADED_FILE.fullmatch(path.name)] if holds_weights(folder) else []
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
        staging = Path(temporary)
        for name, content in companions.items():
            (staging / name).write_bytes(_with_dtype(content, dtype) if name == CONFIG else content)
        _write_weights(staging, tensors)
        written = {path.name for path in staging.iterdir()}
        mode = (staging / CONFIG).stat().st_mode  # safetensors would make its files private
        for name in written:
            (staging / name).chmod(mode)
            (staging / name).replace(folder / name)
    for path in earlier:
        if path.name not in written:
            path.unlink(missing_ok=True)


def _with_dtype(config: bytes, dtype: torch.dtype) -> bytes:
    values = json.loads(config)
    for key in [key for key in ("dtype", "torch_dtype") if key in values] or ["dtype"]:
        values[key] = str(dtype).removeprefix("torch.")
    return (json.dumps(values, indent=2) + "\n").encode()


def _write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    parts: list[list[str]] = []
    total_size = 0
    for part in _in_parts(tensors):
        save_file(part, folder / str(len(parts)), metadata={"format": "pt"})
        parts.append(list(part))
        total_size += sum(tensor.nbytes for tensor in part.values())
    if len(parts) == 1:
        (folder / "0").rename(folder / SINGLE_WEIGHTS)
        return
    weight_map = {}
    for number, names in enumerate(parts):
        file_name = f"model-{number + 1:05}-of-{len(parts):05}.safetensors"
        (folder / str(number)).rename(folder / file_name)
        weight_map.update(dict.fromkeys(names, file_name))
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _in_parts(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yields one dictionary again and again, so that a part's memory is free before the next fills."""
    part: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if part and sum(held.nbytes for held in part.values()) + tensor.nbytes > FILE_BYTES:
            yield part
            part.clear()
        part[name] = tensor
    yield part
