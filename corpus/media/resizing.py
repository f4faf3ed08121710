"""The sizes and the frames that LLaMA-Factory, and then the model's processor, give an image or a video."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from ...errors import UserError, describe_invalid
from ...models.media import MediaSource
from ..text.tokenizer_kinds import optional_json

SHORTEST_SIDE = 28
MOST_ELONGATED, SQUEEZED_TO = 200, 180


class Resizing(BaseModel):
    """Fields are named as in preprocessor_config.json."""

    min_pixels: PositiveInt
    max_pixels: PositiveInt
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.26862954, 0.26130258, 0.27577711)
    rescale_factor: PositiveFloat = 1 / 255
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True
    resample: Literal[3] = 3  # bicubic

    def tokens_along(self, size: tuple[int, int], side: int) -> tuple[int, int]:
        """Its width and its height: the nearest whole numbers of a token's `side` that keep within the limits."""
        counts = [round(length / side) for length in size]
        if math.prod(counts) * side**2 > self.max_pixels:
            excess = math.sqrt(math.prod(size) / self.max_pixels)
            counts = [max(1, math.floor(length / excess / side)) for length in size]
        elif math.prod(counts) * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / math.prod(size))
            counts = [math.ceil(length * growth / side) for length in size]
        return counts[0], counts[1]


def read_resizing(model_folder: Path, is_video: bool) -> Resizing:
    """transformers 5 nests both configs in one file. Before, videos had their own, or went by that of images."""
    nested = optional_json(model_folder / "processor_config.json")
    found: dict[str, Any] = {"processor_config.json": nested.get("video_processor" if is_video else "image_processor")}
    for name in ("video_preprocessor_config.json",) * is_video + ("preprocessor_config.json",):
        found[name] = optional_json(model_folder / name)
    for name, values in found.items():
        if values and isinstance(values, dict):
            size = values["size"] if isinstance(values.get("size"), dict) else {}
            usual = {"min_pixels": 128 * 28**2, "max_pixels": 768 * 28**2}
            usual = usual if is_video else {"min_pixels": 4 * 28**2, "max_pixels": 1280 * 28**2}
            edges = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
            given = [item for part in (usual, size, edges, values) for item in part.items() if item[1] is not None]
            try:
                return Resizing.model_validate(dict(given))
            except ValidationError as error:
                raise UserError(f"{model_folder / name} cannot be used:\n{describe_invalid(error)}") from None
    raise UserError(f"{model_folder} has no preprocessor_config.json, which media need. Copy it from the base model.")


def sampled_frames(source: MediaSource) -> list[int]:
    """Evenly from the first frame to the last."""
    frames: list[int] = np.linspace(0, source.stored_frames - 1, source.sampled_frames).astype(np.int64).tolist()
    return frames


def sizes_within(width: int, height: int, fewest: int, most: int) -> tuple[tuple[int, int], ...]:
    """The widths and heights of LLaMA-Factory's own resizing, which comes before the processor's."""
    for bound, choose in ((most, min), (fewest, max)):
        scale = math.sqrt(choose(bound, width * height) / (width * height))
        width, height = max(1, int(width * scale)), max(1, int(height * scale))
    sizes = [(width, height)]
    width, height = max(width, SHORTEST_SIDE), max(height, SHORTEST_SIDE)
    sizes.append((width, height))
    if max(width, height) > MOST_ELONGATED * min(width, height):
        sizes.append((min(width, SQUEEZED_TO * height), min(height, SQUEEZED_TO * width)))
    return tuple(dict.fromkeys(sizes))
