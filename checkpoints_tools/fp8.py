"""Weights that were published in block-wise FP8. They are read as bf16, and nothing is written in FP8."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..errors import UserError
from ..models.config.decoder import BlockwiseFp8
from ..parallel.shards import Piece
from .weights import WEIGHT_TYPES, SourceTensor

KEY = "quantization_config"
SCALES = "_scale_inv"  # after a weight's name. Despite that, they multiply
INPUT_SCALES = "activation_scale"  # they only serve inference in FP8
CODES = ("float8_e4m3fn", "float8_e5m2")
DTYPE = torch.bfloat16

Block = tuple[int, int]


def block_of(config: Mapping[str, object]) -> Block | None:
    """Of a config that has been checked."""
    return BlockwiseFp8.model_validate(config[KEY]).weight_block_size if config.get(KEY) else None


def without_quantisation(config: bytes) -> bytes:
    """The file that belongs to the weights as they are read."""
    values = json.loads(config)
    if not values.pop(KEY, None):
        return config
    if isinstance(text := values.get("text_config"), dict):
        text.pop(KEY, None)
    return (json.dumps(values, indent=2) + "\n").encode()


def check_scales(name: str, tensors: Mapping[str, SourceTensor], block: Block | None, folder: Path) -> None:
    """A block spans the last two axes."""
    if block is None:
        raise UserError(
            f"{name} in {folder} is quantised to FP8, but config.json has no `{KEY}`. Use the config that belongs to "
            "these weights."
        )
    shape, scales = tensors[name].shape, tensors.get(name + SCALES)
    expected = (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=False)))
    if len(shape) < 2 or not scales or scales.shape != expected or scales.dtype not in WEIGHT_TYPES:
        raise UserError(
            f"{name} in {folder} is quantised to FP8, but has no {name + SCALES} with a float for each block of "
            f"{block[0]} x {block[1]}. Use the model in block-wise FP8 or in 16 bits."
        )


def dequantised(piece: Piece, block: Block, view: Callable[[str, tuple[slice, ...]], Tensor]) -> Tensor:
    rows, columns = (
        torch.arange(axis.start, axis.stop) // side for axis, side in zip(piece.box[-2:], block, strict=True)
    )
    scales = view(piece.name + SCALES, piece.slices[:-2]).float()[..., columns]
    return view(piece.name, piece.slices).float().mul_(scales[..., rows, :]).to(DTYPE)
