"""The sizes and the frames that LLaMA-Factory, and then the model's processor, give an image or a video."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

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

    def tokens_along(self, size: tuple[int, int], side: int, frames: int) -> tuple[int, int]:
        """A frame's width and height, in tokens of this `side`."""
        return _nearest_within(size, side, 1, self.min_pixels, self.max_pixels)


class WholeVideoResizing(Resizing):
    """Its limits are for all frames together."""

    cap_pixels_per_frame: bool = False
    max_video_tokens: PositiveInt = 768  # of a frame, under that cap

    def tokens_along(self, size: tuple[int, int], side: int, frames: int) -> tuple[int, int]:
        most, growth = self.max_pixels, max(1, side / min(size))
        if self.cap_pixels_per_frame:
            most = frames * max(min(self.max_video_tokens * side**2, most // frames), int(self.min_pixels * 1.05))
        return _nearest_within((int(size[0] * growth), int(size[1] * growth)), side, frames, self.min_pixels, most)


def _nearest_within(size: tuple[int, int], side: int, frames: int, fewest: int, most: int) -> tuple[int, int]:
    """The nearest whole numbers of `side` with which so many frames keep within these limits on their pixels."""
    counts, pixels = [round(length / side) for length in size], frames * math.prod(size)
    if frames * math.prod(counts) * side**2 > most:
        counts = [max(1, math.floor(length / math.sqrt(pixels / most) / side)) for length in size]
    elif frames * math.prod(counts) * side**2 < fewest:
        counts = [math.ceil(length * math.sqrt(fewest / pixels) / side) for length in size]
    return counts[0], counts[1]


class Processor(NamedTuple):
    """One of transformers' classes."""

    is_video: bool
    resizing: type[Resizing]
    defaults: Mapping[str, object]
    unread_keys: tuple[str, ...] = ()


IMAGE = Processor(False, Resizing, {"min_pixels": 4 * 28**2, "max_pixels": 1280 * 28**2})
FRAME = Processor(True, Resizing, {"min_pixels": 128 * 28**2, "max_pixels": 768 * 28**2})
WHOLE_VIDEO = Processor(
    True,
    WholeVideoResizing,
    {"min_pixels": 128 * 32**2, "max_pixels": 768 * 32**2, "image_mean": (0.5,) * 3, "image_std": (0.5,) * 3},
    unread_keys=("min_pixels", "max_pixels"),
)


def read_resizing(model_folder: Path, processor: Processor) -> Resizing:
    """transformers 5 nests both configs in one file. Before, videos had their own, or went by that of images."""
    nested, is_video = optional_json(model_folder / "processor_config.json"), processor.is_video
    found: dict[str, Any] = {"processor_config.json": nested.get("video_processor" if is_video else "image_processor")}
    for name in ("video_preprocessor_config.json",) * is_video + ("preprocessor_config.json",):
        found[name] = optional_json(model_folder / name)
    for name, values in found.items():
        if values and isinstance(values, dict):
            size = values["size"] if isinstance(values.get("size"), dict) else {}
            edges = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
            read = {key: value for key, value in values.items() if key not in processor.unread_keys}
            parts = (processor.defaults, size, edges, read)
            given = {key: value for part in parts for key, value in part.items() if value is not None}
            try:
                return processor.resizing.model_validate(given)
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
