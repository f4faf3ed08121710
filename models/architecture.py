"""From the values of config.json to the one decoder's shape and its kinds of layer."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import ValidationError

from ..errors import UserError, describe_invalid
from .config.decoder import DecoderConfig, DecoderKeys, require, text_part
from .config.families import FAMILIES, TensorNames, identify_family
from .config.rope import Rope
from .config.vision import Vision
from .layers.block import BlockKind
from .layers.registry import FEED_FORWARDS, MIXERS


class LayerKind(NamedTuple):
    mixer: BlockKind
    feed_forward: BlockKind


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    hidden_size: int
    layer_kinds: tuple[LayerKind, ...]  # by layer
    vocabulary_size: int
    norm_epsilon: float
    zero_centred_norms: bool  # they multiply by 1 + weight
    rope: Rope | None  # None for ALiBi
    tied: bool
    normalised_head: bool
    z_loss_weight: float
    padding_id: int | None
    initial_deviation: float
    names: TensorNames
    vision: Vision | None = None
    aux_loss_coefficient: float = 0.0  # the config's, for its experts

    @functools.cached_property
    def block_kinds(self) -> list[BlockKind]:
        """Each once."""
        return list(dict.fromkeys(kind for layer in self.layer_kinds for kind in layer))

    @property
    def experts_by_layer(self) -> list[int]:
        return [layer.feed_forward.experts for layer in self.layer_kinds]

    @property
    def deep_levels(self) -> int:
        """After each of so many first layers, DeepStack adds features to the media's tokens."""
        return min(self.vision.deep_levels, self.layers) if self.vision else 0

    @property
    def max_tensor_ranks(self) -> int:
        return min(self.vocabulary_size, *(kind.max_tensor_ranks for kind in self.block_kinds))

    @property
    def takes_segments(self) -> bool:
        return all(layer.mixer.takes_segments for layer in self.layer_kinds)

    def max_context_ranks(self, tp: int) -> int:
        return min(mixer.max_context_ranks(tp) for mixer in {layer.mixer for layer in self.layer_kinds})


def read_architecture(values: Mapping[str, Any], source: str, model_family: str | None = None) -> Architecture:
    """`source` names the file in errors."""
    family = identify_family(values, source, model_family)
    try:
        return _architecture(family, DecoderConfig.read(values, family, MIXERS))
    except ValidationError as error:
        problems = describe_invalid(error, FAMILIES[family].spellings)
        raise UserError(f"{source} describes a model that Shardline cannot train:\n{problems}") from None
    except UserError as rule:
        raise UserError(f"{source}: {rule}. Correct the file.") from None


def differences(a: Architecture, b: Architecture) -> list[str]:
    """In what the two compute."""
    ours, theirs = facts(a), facts(b)
    compared = (name for name in ours if name not in ("initial_deviation", "aux_loss_coefficient"))
    changed = (name for name in compared if ours[name] != theirs.get(name, ours[name]))
    return [f"{name}: {ours[name]} against {theirs[name]}" for name in changed]


def lost_theta(values: Mapping[str, Any], architecture: Architecture) -> object:
    """The theta in this config's `rope_parameters`, if `rope_scaling` has put another in its place."""
    stated = text_part(values, FAMILIES[architecture.family]).get("rope_parameters")
    theta = stated.get("rope_theta") if isinstance(stated, dict) else None
    return theta if architecture.rope and theta != architecture.rope.rope_theta else None


def _architecture(family_name: str, config: DecoderConfig) -> Architecture:
    family, keys, padding_id = config.family, config.keys, config.keys.pad_token_id
    require(not (family.normalised_head and keys.tie_word_embeddings), "a normalised head cannot be tied")
    require(padding_id is None or -1 <= padding_id < keys.vocab_size, "pad_token_id must be below vocab_size")
    require(len(config.layer_types) == keys.num_hidden_layers, "layer_types must have num_hidden_layers entries")
    if config.vision and config.rope:
        _check_tower(config.vision, keys, config.rope)
    feed_forward, mixers = FEED_FORWARDS[family.feed_forward], enumerate(map(MIXERS.__getitem__, config.layer_types))
    kinds = [LayerKind(mixer.read(config, index), feed_forward.read(config, index)) for index, mixer in mixers]
    return Architecture(
        family=family_name,
        layers=keys.num_hidden_layers,
        hidden_size=keys.hidden_size,
        layer_kinds=tuple(kinds),
        vocabulary_size=keys.vocab_size,
        norm_epsilon=keys.rms_norm_eps,
        zero_centred_norms=family.hybrid,
        rope=config.rope,
        tied=keys.tie_word_embeddings,
        normalised_head=family.normalised_head,
        z_loss_weight=keys.z_loss_weight,
        padding_id=None if padding_id is None else padding_id % keys.vocab_size,  # old Llama configs say -1
        initial_deviation=keys.initializer_range,
        names=family.names,
        vision=config.vision,
        aux_loss_coefficient=keys.router_aux_loss_coef * keys.output_router_logits,
    )


def _check_tower(vision: Vision, keys: DecoderKeys, rope: Rope) -> None:
    covered = vision.window_size is None or vision.window_size >= vision.token_side
    require(vision.out_hidden_size == keys.hidden_size, "the vision tower's output must be as wide as hidden_size")
    require(vision.hidden_size % (4 * vision.num_heads) == 0, "the size of the vision tower's heads must divide by 4")
    require(covered, "window_size must cover a token's pixels")
    require(max(vision.token_ids) < keys.vocab_size, "the ids of the image and video tokens must be below vocab_size")
    require(rope.rope_type != "dynamic", "RoPE scaling `dynamic` cannot be used with a vision tower")


def facts(architecture: Architecture) -> dict[str, object]:
    """What the layers have in common stands once, and the rest by layer."""
    by_layer: defaultdict[str, list[object]] = defaultdict(list)
    for layer in architecture.layer_kinds:
        for role, kind in layer._asdict().items():
            for name, value in {role: type(kind).__name__, **vars(kind)}.items():
                by_layer[name].append(value)
    unrelated = ("names", "vision", "layer_kinds", "block_kinds")
    return {
        **{name: value for name, value in vars(architecture).items() if name not in unrelated},
        **{name: values[0] if len(set(values)) == 1 else tuple(values) for name, values in by_layer.items()},
        **{f"the tower's {key}": value for key, value in architecture.vision or ()},
    }
