"""The job that every contender trains: Llama-3-8B's shape cut to 8 layers, on random tokens."""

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
ROWS_PER_MICRO_BATCH = 2
MICRO_BATCHES = 8
STEP_TOKENS = ROW_TOKENS * ROWS_PER_MICRO_BATCH * MICRO_BATCHES
LEARNING_RATE = 1e-5
WARM_UP_STEPS = 2  # compilation, and the first allocation of optimizer state
TIMED_STEPS = 8
STEPS = WARM_UP_STEPS + TIMED_STEPS


def flops_per_token() -> int:
    """Six for each matrix weight but the embedding, and causal attention at half."""
    hidden = CONFIG["hidden_size"]
    key_size = hidden // CONFIG["num_attention_heads"] * CONFIG["num_key_value_heads"]
    layer = hidden * (2 * hidden + 2 * key_size + 3 * CONFIG["intermediate_size"] + ROW_TOKENS)
    return int(6 * (CONFIG["num_hidden_layers"] * layer + hidden * CONFIG["vocab_size"]))
