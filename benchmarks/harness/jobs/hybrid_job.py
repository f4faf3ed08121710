"""The job that every contender trains on a hybrid model: Qwen3.5-9B's shape, with a small vocabulary."""

from collections.abc import Mapping
from typing import Any

CONFIG: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "vocab_size": 8192,
}
LORA_CONFIG = CONFIG | {"num_hidden_layers": 32}
LORA_RANK, LORA_ROW_TOKENS = 8, 1024
LINEAR_HEAD_SIZE = 128


def row_flops(config: Mapping[str, Any], length: int) -> int:
    """Six a token for each matrix weight, and causal attention at half. The delta rule's own count as none."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    attention = hidden * (3 * queries + 2 * keys) + queries * length
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    deltanet = hidden * ((2 * key_heads + 3 * heads) * LINEAR_HEAD_SIZE + 2 * heads)
    mixers = layers // 4 * attention + (layers - layers // 4) * deltanet
    return int(6 * length * (mixers + hidden * (3 * layers * config["intermediate_size"] + config["vocab_size"])))
