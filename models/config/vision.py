"""The vision tower of Qwen2-VL and Qwen2.5-VL as data: its config and its tensors. `tower.py` runs it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from .rope import RopeKeys
from .sizes import Heads, Labels, Layers, MlpWidth, TowerFactor, TowerWindow, Width

TOWER = "visual."
PROJECTOR = "visual.merger."
COLOURS = 3


class Vision(BaseModel):
    """Fields are named as in Qwen2.5-VL's `vision_config`, or at the top of config.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    generation: Literal["qwen2_vl", "qwen2_5_vl"]
    depth: Layers = 32
    hidden_size: Width
    intermediate_size: MlpWidth
    out_hidden_size: Width
    num_heads: Heads = 16
    hidden_act: Literal["quick_gelu", "gelu", "silu"]
    in_channels: Literal[3] = 3
    patch_size: TowerFactor = 14
    temporal_patch_size: TowerFactor = 2  # frames
    spatial_merge_size: TowerFactor = 2
    rope_theta: Literal[10000] = 10000
    window_size: TowerWindow = 112  # pixels; this and the next two apply only to Qwen2.5-VL
    fullatt_block_indexes: tuple[NonNegativeInt, ...] = (7, 15, 23, 31)
    tokens_per_second: Annotated[int | float, Field(gt=0, le=2**16)] = 4
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (16, 24, 24)
    image_token_id: NonNegativeInt = 151655
    video_token_id: NonNegativeInt = 151656
    vision_start_token_id: NonNegativeInt = 151652
    vision_end_token_id: NonNegativeInt = 151653

    @property
    def is_windowed(self) -> bool:
        return self.generation == "qwen2_5_vl"

    @property
    def patches_per_token(self) -> int:
        return self.spatial_merge_size**2

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.spatial_merge_size

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.image_token_id, self.video_token_id, self.vision_start_token_id, self.vision_end_token_id


class _Sections(BaseModel):
    vision_config: dict[str, Any] = {}
    num_labels: Labels | None = None


class _Section(RopeKeys):
    num_labels: Labels = 2


class _FirstGeneration(BaseModel):
    embed_dim: Width = 1280
    mlp_ratio: TowerFactor = 4
    hidden_size: Width = 3584


def read_vision(generation: str, config: Mapping[str, Any], text_rope: Mapping[str, Any]) -> Vision:
    """Raises `ValidationError`."""
    sections = _Sections.model_validate(config)
    own = {key: value for key, value in sections.vision_config.items() if value is not None}
    own |= _Section.model_validate(own).rope_in_force
    if generation == "qwen2_vl":
        sizes = _FirstGeneration.model_validate(own)
        own = {"hidden_act": "quick_gelu", **own, "hidden_size": sizes.embed_dim, "out_hidden_size": sizes.hidden_size}
        own["intermediate_size"] = sizes.embed_dim * sizes.mlp_ratio
    else:
        own = {"hidden_act": "silu", "hidden_size": 3584, "intermediate_size": 3420, "out_hidden_size": 3584, **own}
    ids = {key: value for key, value in config.items() if key.endswith("_token_id") and value is not None}
    axes = {key: value for key, value in text_rope.items() if key == "mrope_section"}
    return Vision.model_validate({**own, **ids, **axes, "generation": generation})


def tower_shapes(vision: Vision) -> dict[str, tuple[int, ...]]:
    """In the order of their use."""
    width, mlp, merged = vision.hidden_size, vision.intermediate_size, vision.hidden_size * vision.patches_per_token
    patch = (COLOURS, vision.temporal_patch_size, vision.patch_size, vision.patch_size)

    def linear(module: str, outputs: int, inputs: int) -> dict[str, tuple[int, ...]]:
        return {f"{module}.weight": (outputs, inputs), f"{module}.bias": (outputs,)}

    def norm(module: str) -> dict[str, tuple[int, ...]]:
        return {f"{module}.{part}": (width,) for part in ("weight", "bias")[: 1 if vision.is_windowed else 2]}

    *widening, narrowing = ("gate_proj", "up_proj", "down_proj") if vision.is_windowed else ("fc1", "fc2")
    block = norm("norm1") | linear("attn.qkv", 3 * width, width) | linear("attn.proj", width, width) | norm("norm2")
    for module in widening:
        block |= linear(f"mlp.{module}", mlp, width)
    block |= linear(f"mlp.{narrowing}", width, mlp)
    return {
        f"{TOWER}patch_embed.proj.weight": (width, *patch),
        **{f"{TOWER}blocks.{index}.{name}": shape for index in range(vision.depth) for name, shape in block.items()},
        **norm(f"{PROJECTOR}ln_q"),
        **linear(f"{PROJECTOR}mlp.0", merged, merged),
        **linear(f"{PROJECTOR}mlp.2", vision.out_hidden_size, merged),
    }
