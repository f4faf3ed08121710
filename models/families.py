"""Each model family as data: its switches, the defaults of its config, and the names of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TensorNames:
    """Module paths, without `.weight` or `.bias`. Those from `attention_norm` on follow a layer's prefix."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer_prefix: str = "model.layers.{index}."
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    attention_output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"


Switch = bool | str  # fixed, or the config key that decides


@dataclass(frozen=True)
class Family:
    qkv_bias: Switch
    output_bias: Switch
    mlp_bias: Switch = False
    sliding_window: Switch = False
    qk_norm: bool = False
    config_defaults: Mapping[str, object] = field(default_factory=dict)
    names: TensorNames = TensorNames()


_QWEN_DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

# By the `model_type` of config.json.
FAMILIES = {
    "llama": Family(qkv_bias="attention_bias", output_bias="attention_bias", mlp_bias="mlp_bias"),
    "qwen2": Family(
        qkv_bias=True, output_bias=False, sliding_window="use_sliding_window", config_defaults=_QWEN_DEFAULTS
    ),
    "qwen3": Family(
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        sliding_window="use_sliding_window",
        qk_norm=True,
        config_defaults={**_QWEN_DEFAULTS, "head_dim": 128},
    ),
}
