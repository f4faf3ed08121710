"""The job that every contender trains: Llama-3-8B's shape cut to 8 layers, on random tokens."""

from collections.abc import Mapping
from typing import Any

CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
ROW_TOKENS = 4096
STEP_ROWS = 16
STEP_TOKENS = ROW_TOKENS * STEP_ROWS
LEARNING_RATE = 1e-5
WARM_UP_STEPS = 2  # compilation, and the first allocation of optimizer state
TIMED_STEPS = 6
STEPS = WARM_UP_STEPS + TIMED_STEPS
BRIEF_STEPS = WARM_UP_STEPS + 4  # where many settings are timed


def layer_flops(config: Mapping[str, Any], length: int) -> int:
    """Of one row in one layer: six a token for each matrix weight, and causal attention at half."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    key_size = hidden // heads * config.get("num_key_value_heads", heads)
    mlp = config["intermediate_size"] // (2 if config["model_type"] == "qwen" else 1)  # Qwen-1 counts gate and up
    return int(6 * length * hidden * (2 * hidden + 2 * key_size + 3 * mlp + length))


def row_flops(config: Mapping[str, Any], length: int) -> int:
    """With the head, and without the embedding."""
    head = 6 * length * config["hidden_size"] * config["vocab_size"]
    return int(config["num_hidden_layers"] * layer_flops(config, length) + head)
