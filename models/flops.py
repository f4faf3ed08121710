"""The useful FLOPs of training: causal attention counts at half, and nothing is recomputed."""

from collections.abc import Sequence
from dataclasses import dataclass

from .architecture import Architecture
from .layers.costs import Conditions, total
from .media import Medium
from .shards import fullest_shard
from .tuning import Tuning
from .vision.shard import TowerCosts


@dataclass(frozen=True)
class TrainingFlops:
    """A matrix has one matmul forward, one for its input's gradient and, if it trains, one for its own."""

    per_token: int
    per_squared_length: int
    per_label: int  # only these reach the head
    tower: TowerCosts | None

    @classmethod
    def of(cls, architecture: Architecture, tuning: Tuning) -> "TrainingFlops":
        shard = fullest_shard(architecture, 1, tuning)
        assert shard.output is not None
        layers = shard.layer_costs(Conditions())
        per_token = round(2 * sum(work.weights for work in total(layers)[:3]))
        attention = total(layers).forward.attention + 2 * total(layers[shard.frozen_layers :]).forward.attention
        head = shard.output.head.weight
        tower = TowerCosts.of(architecture.vision, shard.tower) if architecture.vision and shard.tower else None
        return cls(per_token, round(attention), 2 * (2 + head.trains) * head.size, tower)

    def __call__(self, length: int, labels: int, media: Sequence[Medium] = ()) -> int:
        seeing = sum(medium.tokens * self.tower.flops(medium.step_tokens) for medium in media if self.tower)
        return (self.per_token + self.per_squared_length * length) * length + self.per_label * labels + seeing

    def of_length(self, length: int) -> int:
        """With every token labelled. Micro-batches are balanced by this."""
        return self(length, length)
