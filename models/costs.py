"""What the decoder costs. FLOPs count 6 a matrix weight a token, causal attention at half, and no recomputation."""

from dataclasses import dataclass

from .alibi import widened_head_size
from .architecture import Architecture
from .shards import shard_model
from .tuning import Tuning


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


@dataclass(frozen=True)
class TrainingFlops:
    """What a run really computes: a product counts 2 forward, 2 for its input's gradient and 2 for its own."""

    per_token: int
    per_squared_length: int
    per_label: int  # only these reach the head

    @classmethod
    def of(cls, architecture: Architecture, tuning: Tuning) -> "TrainingFlops":
        (shard,) = shard_model(architecture, [architecture.layers], 1, tuning).values()
        assert shard.output is not None
        per_token = per_squared_length = 0
        for layer in shard.layers:
            backward = layer.index >= shard.frozen_layers
            matrices = (parameter for parameter in layer.parameters() if len(parameter.shape) == 2)
            per_token += sum(2 * (1 + backward + matrix.trains) * matrix.size for matrix in matrices)
            per_squared_length += (6 if backward else 2) * architecture.query_heads * architecture.head_size
        head = shard.output.head.weight
        return cls(per_token, per_squared_length, 2 * (2 + head.trains) * head.size)

    def __call__(self, length: int, labels: int) -> int:
        return (self.per_token + self.per_squared_length * length) * length + self.per_label * labels


def saved_values_per_token(architecture: Architecture) -> int:
    """What one layer keeps for its backward pass, summed over TP ranks, with fused kernels."""
    heads, head_size = 2 * architecture.query_heads + 2 * architecture.key_value_heads, architecture.head_size
    attention = heads * head_size
    if architecture.rope is None:  # the output is kept twice: widened, and cut back
        attention = heads * widened_head_size(head_size) + architecture.query_heads * head_size
    return 4 * architecture.hidden_size + attention + 3 * architecture.mlp_size
