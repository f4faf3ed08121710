"""What the decoder costs. FLOPs count 6 a matrix weight a token, causal attention at half, and no recomputation."""

from .alibi import widened_head_size
from .architecture import Architecture


def layer_flops(architecture: Architecture, length: int) -> int:
    """One layer, forward and backward, on one example."""
    query_size = architecture.query_heads * architecture.head_size
    key_size = architecture.key_value_heads * architecture.head_size
    weights = architecture.hidden_size * (2 * query_size + 2 * key_size + 3 * architecture.mlp_size)
    return 6 * length * (weights + query_size * length)


def head_flops(architecture: Architecture, tokens: int) -> int:
    return 6 * tokens * architecture.hidden_size * architecture.vocabulary_size


def example_flops(architecture: Architecture, length: int) -> int:
    return architecture.layers * layer_flops(architecture, length) + head_flops(architecture, length)


def saved_values_per_token(architecture: Architecture) -> int:
    """What one layer keeps for its backward pass, summed over TP ranks, with fused kernels."""
    heads, head_size = 2 * architecture.query_heads + 2 * architecture.key_value_heads, architecture.head_size
    attention = heads * head_size
    if architecture.rope is None:  # the output is kept twice: widened, and cut back
        attention = heads * widened_head_size(head_size) + architecture.query_heads * head_size
    return 4 * architecture.hidden_size + attention + 3 * architecture.mlp_size
