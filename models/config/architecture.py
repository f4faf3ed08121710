"""From the values of config.json to the one decoder's shape and switches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ConfigDict, NonNegativeFloat, PositiveFloat, ValidationError

from ...errors import UserError, describe_invalid
from .families import FAMILIES, Family, Switch, TensorNames, identify_family
from .rope import Rope, RopeKeys
from .sizes import Heads, HeadSize, Labels, Layers, MlpWidth, Positions, Vocabulary, Width
from .vision import Vision, read_vision


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    key_value_heads: int
    head_size: int
    vocabulary_size: int
    norm_epsilon: float
    rope: Rope | None  # None for ALiBi
    windows: tuple[int | None, ...]  # by layer: how many keys a query sees, itself included; None for all
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    normalised_head: bool
    z_loss_weight: float
    padding_id: int | None
    initial_deviation: float
    names: TensorNames
    vision: Vision | None = None

    @property
    def max_tensor_ranks(self) -> int:
        """Every TP rank needs a query head, an MLP column and a row of the vocabulary."""
        return min(self.query_heads, self.mlp_size, self.vocabulary_size)


def differences(a: Architecture, b: Architecture) -> list[str]:
    """In what the two compute."""
    ours, theirs = (vars(one) | {f"the tower's {key}": value for key, value in one.vision or ()} for one in (a, b))
    return [
        f"{name}: {value} against {theirs[name]}"
        for name, value in ours.items()
        if name not in ("names", "initial_deviation", "vision") and value != theirs.get(name, value)
    ]


class _Config(RopeKeys):
    """The keys that bear on training. A `Literal` marks a feature that the decoder does not have."""

    model_config = ConfigDict(allow_inf_nan=False)

    num_hidden_layers: Layers
    hidden_size: Width
    intermediate_size: MlpWidth
    num_attention_heads: Heads
    vocab_size: Vocabulary
    num_key_value_heads: Heads | None = None
    head_dim: HeadSize | None = None
    num_labels: Labels = 2
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: Positions = 2048
    original_max_position_embeddings: Positions | None = None
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    initializer_range: NonNegativeFloat = 0.02
    attention_bias: bool = False
    mlp_bias: bool = False
    no_bias: bool = True
    z_loss_weight: NonNegativeFloat = 0.0
    use_sliding_window: bool = False
    sliding_window: int | None = None
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    partial_rotary_factor: Literal[1] = 1
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_dropout: Literal[0] = 0
    emb_dropout_prob: Literal[0] = 0
    quantization_config: None = None


def read_architecture(values: Mapping[str, Any], source: str, model_family: str | None = None) -> Architecture:
    """`source` names the file in errors."""
    family_name = identify_family(values, source, model_family)
    family = FAMILIES[family_name]
    try:
        config = _Config.model_validate(_in_llamas_spelling(_text_part(values) if family.has_tower else values, family))
        alibi = family.alibi_without is not None and family.alibi_without not in config.model_fields_set
        rope = None if alibi else _read_rope(config, family.has_tower)
        vision = read_vision(family_name, values, config.rope_in_force) if family.has_tower else None
    except ValidationError as error:
        problems = describe_invalid(error, family.spellings)
        raise UserError(f"{source} describes a model that Shardline cannot train:\n{problems}") from None

    def is_on(switch: Switch) -> bool:
        if isinstance(switch, bool):
            return switch
        return bool(getattr(config, switch.removeprefix("not "))) != switch.startswith("not ")

    key_value_heads = config.num_key_value_heads or config.num_attention_heads
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    padding_id = config.pad_token_id
    windows = _windows(config, is_on(family.sliding_window))
    for holds, rule in (
        (config.num_attention_heads % key_value_heads == 0, "num_key_value_heads must divide num_attention_heads"),
        (head_size > 0 and head_size % 2 == 0, "the size of a head must be even"),
        (config.intermediate_size >= family.mlp_size_divisor, "intermediate_size is too small"),
        (not (family.normalised_head and config.tie_word_embeddings), "a normalised head cannot be tied"),
        (padding_id is None or -1 <= padding_id < config.vocab_size, "pad_token_id must be below vocab_size"),
        (all(size is None or 0 < size < 2**63 for size in windows), "sliding_window must be a number of tokens"),
        (len(windows) == config.num_hidden_layers, "layer_types must have num_hidden_layers entries"),
        *(_rules_of_tower(vision, config, head_size, rope) if vision and rope else ()),
    ):
        if not holds:
            raise UserError(f"{source}: {rule}. Correct the file.")
    return Architecture(
        family=family_name,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size // family.mlp_size_divisor,
        query_heads=config.num_attention_heads,
        key_value_heads=key_value_heads,
        head_size=head_size,
        vocabulary_size=config.vocab_size,
        norm_epsilon=config.rms_norm_eps,
        rope=rope,
        windows=windows,
        qkv_bias=is_on(family.qkv_bias),
        output_bias=is_on(family.output_bias),
        mlp_bias=is_on(family.mlp_bias),
        qk_norm=family.qk_norm,
        tied=config.tie_word_embeddings,
        normalised_head=family.normalised_head,
        z_loss_weight=config.z_loss_weight,
        padding_id=None if padding_id is None else padding_id % config.vocab_size,  # old Llama configs say -1
        initial_deviation=config.initializer_range,
        names=family.names,
        vision=vision,
    )


def lost_theta(values: Mapping[str, Any], architecture: Architecture) -> object:
    """The theta in this config's `rope_parameters`, if `rope_scaling` has put another in its place."""
    stated = (_text_part(values) if architecture.vision else values).get("rope_parameters")
    theta = stated.get("rope_theta") if isinstance(stated, dict) else None
    return theta if architecture.rope and theta != architecture.rope.rope_theta else None


def _text_part(values: Mapping[str, Any]) -> dict[str, Any]:
    """Published configs have the decoder's keys at the top, and transformers 5 moves them into `text_config`."""
    if not isinstance(text := values.get("text_config"), dict):
        return {**values, "original_max_position_embeddings": None}  # transformers does not move this one
    tied = values.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    return text | {"quantization_config": values.get("quantization_config"), "tie_word_embeddings": tied}


def _rules_of_tower(vision: Vision, config: _Config, head_size: int, rope: Rope) -> list[tuple[bool, str]]:
    return [
        (2 * sum(vision.mrope_section) == head_size, "mrope_section must add up to half the size of a head"),
        (vision.out_hidden_size == config.hidden_size, "the vision tower's output must be as wide as hidden_size"),
        (vision.hidden_size % (4 * vision.num_heads) == 0, "the size of the vision tower's heads must divide by 4"),
        (not vision.is_windowed or vision.window_size >= vision.token_side, "window_size must cover a token's pixels"),
        (max(vision.token_ids) < config.vocab_size, "the ids of the image and video tokens must be below vocab_size"),
        (rope.rope_type != "dynamic", "RoPE scaling `dynamic` cannot be used with a vision tower"),
    ]


def _in_llamas_spelling(values: Mapping[str, Any], family: Family) -> dict[str, Any]:
    read = {key: value for key, value in values.items() if key not in family.unread_keys}
    respelled = {key: values[spelling] for key, spelling in family.spellings.items() if spelling in values}
    return _without_nulls({**family.config_defaults, **read, **respelled})


def _read_rope(config: _Config, has_tower: bool) -> Rope:
    given = config.rope_in_force
    fields = {
        "rope_type": given.get("type", "default"),
        "original_max_position_embeddings": config.max_position_embeddings,
        **given,
    }
    if config.original_max_position_embeddings and fields["rope_type"] in ("llama3", "yarn"):
        fields["original_max_position_embeddings"] = config.original_max_position_embeddings  # it wins from outside
    if has_tower and fields["rope_type"] == "mrope":  # the plain frequencies, shared among three axes
        fields["rope_type"] = "default"
    if fields["rope_type"] == "dynamic":  # this kind always counts from the config's own context length
        fields["original_max_position_embeddings"] = config.max_position_embeddings
    return Rope.model_validate(fields)


def _windows(config: _Config, sliding: bool) -> tuple[int | None, ...]:
    window = config.sliding_window if sliding else None
    if config.layer_types is not None:
        return tuple(window if kind == "sliding_attention" else None for kind in config.layer_types)
    return tuple(window if index >= config.max_window_layers else None for index in range(config.num_hidden_layers))


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
