"""The job that every contender trains on a model with experts: Qwen3-30B-A3B's shape, with a small vocabulary."""

from collections.abc import Mapping
from typing import Any

CONFIG: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 8192,
}
LORA_CONFIG: dict[str, Any] = CONFIG | {"num_hidden_layers": 16}
LORA_RANK, LORA_ROW_TOKENS = 8, 1024


def row_flops(config: Mapping[str, Any], length: int) -> int:
    """Six a token for each matrix weight that it meets, with the router and the head, and causal attention at half."""
    hidden = config["hidden_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    attention = 2 * hidden * (queries + keys) + queries * length
    experts = hidden * (config["num_experts"] + 3 * config["num_experts_per_tok"] * config["moe_intermediate_size"])
    return int(6 * length * (config["num_hidden_layers"] * (attention + experts) + hidden * config["vocab_size"]))
