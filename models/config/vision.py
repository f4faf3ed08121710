"""A vision tower as data: its generation, its config and its tensors. `tower.py` runs it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from .rope import RopeKeys
from .sizes import Heads, Labels, Layers, MlpWidth, TowerFactor, TowerWindow, Vocabulary, Width

TOWER = "visual."
PROJECTOR = "visual.merger."
DEEP_MERGERS = "visual.deepstack_merger_list."
POSITION_TABLE = "visual.pos_embed.weight"
COLOURS = 3

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Generation:
    """What a tower's config leaves unsaid."""

    classes: tuple[str, str, str]  # in transformers: the model's package, and the tower's config and module
    defaults: Mapping[str, object]  # of `Vision`. A field that has None there counts only if it is listed here
    mlp: tuple[str, ...]  # a block's modules, of which the last narrows
    merger: tuple[str, str, str] = ("ln_q", "mlp.0", "mlp.2")  # its norm, and its two linear modules
    norm_bias: bool = True  # a LayerNorm, and not an RMSNorm
    patch_bias: bool = False
    time_stamps: bool = False  # each step of a video is placed like an image, after its time as text
    whole_video_limits: bool = False  # the processor's limits on pixels are for all of a video's frames together
    mostly_text: bool = False  # the model's usual jobs have no media


_QWEN3_DEFAULTS = {
    **{"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 3584, "patch_size": 16},
    **{"hidden_act": "gelu_pytorch_tanh", "num_position_embeddings": 2304},
}

_QWEN3_VL = Generation(
    classes=("qwen3_vl", "Qwen3VLVisionConfig", "Qwen3VLVisionModel"),
    defaults={**_QWEN3_DEFAULTS, "mrope_section": (24, 20, 20), "deepstack_visual_indexes": (8, 16, 24)},
    mlp=("linear_fc1", "linear_fc2"),
    merger=("norm", "linear_fc1", "linear_fc2"),
    patch_bias=True,
    time_stamps=True,
    whole_video_limits=True,
)

# By family.
GENERATIONS = {
    "qwen2_vl": Generation(
        classes=("qwen2_vl", "Qwen2VLVisionConfig", "Qwen2VisionTransformerPretrainedModel"),
        defaults={"hidden_act": "quick_gelu"},
        mlp=("fc1", "fc2"),
    ),
    "qwen2_5_vl": Generation(
        classes=("qwen2_5_vl", "Qwen2_5_VLVisionConfig", "Qwen2_5_VisionTransformerPretrainedModel"),
        defaults={
            **{"hidden_size": 3584, "intermediate_size": 3420, "out_hidden_size": 3584, "hidden_act": "silu"},
            **{"window_size": 112, "fullatt_block_indexes": (7, 15, 23, 31), "tokens_per_second": 4},
        },
        mlp=("gate_proj", "up_proj", "down_proj"),
        norm_bias=False,
    ),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_5": replace(
        _QWEN3_VL,
        mostly_text=True,
        defaults={
            **_QWEN3_DEFAULTS,
            **{"mrope_section": (11, 11, 10), "image_token_id": 248056, "video_token_id": 248057},
            **{"vision_start_token_id": 248053, "vision_end_token_id": 248054},
        },
    ),
}
GENERATIONS |= {f"{dense}_moe": GENERATIONS[dense] for dense in ("qwen3_vl", "qwen3_5")}


class Vision(BaseModel):
    """Fields are named as in `vision_config` from Qwen2.5-VL on, or at the top of config.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    family: str
    depth: Layers = 32
    hidden_size: Width
    intermediate_size: MlpWidth
    out_hidden_size: Width
    num_heads: Heads = 16
    hidden_act: Literal["quick_gelu", "gelu", "gelu_pytorch_tanh", "silu"]
    in_channels: Literal[3] = 3
    patch_size: TowerFactor = 14
    temporal_patch_size: TowerFactor = 2  # frames
    spatial_merge_size: TowerFactor = 2
    rope_theta: Literal[10000] = 10000
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (16, 24, 24)
    image_token_id: NonNegativeInt = 151655
    video_token_id: NonNegativeInt = 151656
    vision_start_token_id: NonNegativeInt = 151652
    vision_end_token_id: NonNegativeInt = 151653
    window_size: TowerWindow | None = None  # pixels
    fullatt_block_indexes: tuple[NonNegativeInt, ...] | None = None
    tokens_per_second: Annotated[int | float, Field(gt=0, le=2**16)] | None = None
    num_position_embeddings: Vocabulary | None = None
    deepstack_visual_indexes: Annotated[tuple[NonNegativeInt, ...], Field(max_length=2**9)] | None = None

    @property
    def generation(self) -> Generation:
        return GENERATIONS[self.family]

    @property
    def deep_levels(self) -> int:
        """How many of its blocks give DeepStack a feature."""
        return sum(index in (self.deepstack_visual_indexes or ()) for index in range(self.depth))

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


def read_vision(family: str, config: Mapping[str, Any], text_rope: Mapping[str, Any]) -> Vision:
    """Raises `ValidationError`."""
    sections, defaults = _Sections.model_validate(config), GENERATIONS[family].defaults
    unread = {name for name, field in Vision.model_fields.items() if field.default is None} - set(defaults)
    own = {key: value for key, value in sections.vision_config.items() if value is not None and key not in unread}
    own |= _Section.model_validate(own).rope_in_force
    if family == "qwen2_vl":
        sizes = _FirstGeneration.model_validate(own)
        own |= {"hidden_size": sizes.embed_dim, "out_hidden_size": sizes.hidden_size}
        own["intermediate_size"] = sizes.embed_dim * sizes.mlp_ratio
    ids = {key: value for key, value in config.items() if key.endswith("_token_id") and value is not None}
    axes = {key: value for key, value in text_rope.items() if key == "mrope_section"}
    return Vision.model_validate({**defaults, **own, **ids, **axes, "family": family})


def tower_shapes(vision: Vision) -> Shapes:
    """In the order of their use."""
    generation, width, mlp = vision.generation, vision.hidden_size, vision.intermediate_size
    merged = width * vision.patches_per_token

    def linear(module: str, outputs: int, inputs: int) -> Shapes:
        return {f"{module}.weight": (outputs, inputs), f"{module}.bias": (outputs,)}

    def norm(module: str, size: int = width) -> Shapes:
        return {f"{module}.{part}": (size,) for part in ("weight", "bias")[: 1 + generation.norm_bias]}

    def merger(prefix: str, normed: int) -> Shapes:
        first, second, third = (prefix + module for module in generation.merger)
        return norm(first, normed) | linear(second, merged, merged) | linear(third, vision.out_hidden_size, merged)

    *widening, narrowing = generation.mlp
    block = norm("norm1") | linear("attn.qkv", 3 * width, width) | linear("attn.proj", width, width) | norm("norm2")
    for module in widening:
        block |= linear(f"mlp.{module}", mlp, width)
    block |= linear(f"mlp.{narrowing}", width, mlp)

    patch = (COLOURS, vision.temporal_patch_size, vision.patch_size, vision.patch_size)
    shapes: Shapes = {f"{TOWER}patch_embed.proj.weight": (width, *patch)}
    if generation.patch_bias:
        shapes[f"{TOWER}patch_embed.proj.bias"] = (width,)
    if vision.num_position_embeddings:
        shapes[POSITION_TABLE] = (vision.num_position_embeddings, width)
    for index in range(vision.depth):
        shapes |= {f"{TOWER}blocks.{index}.{name}": shape for name, shape in block.items()}
    for index, _ in enumerate(vision.deepstack_visual_indexes or ()):
        shapes |= merger(f"{DEEP_MERGERS}{index}.", merged)
    return shapes | merger(PROJECTOR, width)


def is_linear(name: str, shape: tuple[int, ...]) -> bool:
    """Whether this tensor of a tower is a linear module's matrix, which LoRA can adapt."""
    return len(shape) == 2 and name != POSITION_TABLE
