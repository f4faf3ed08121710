"""The model's parts as the fullest rank of a TP group has them, summed over any stage."""

import functools
import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from ...models.architecture import Architecture
from ...models.decoder import Recomputed
from ...models.layers.costs import Conditions, Costs, Size, size_of, total
from ...models.shards import fullest_shard
from ...models.tuning import Tuning
from ...parallel.tensor.quantised import QuantisedParameter


class Stage(NamedTuple):
    number: int
    layers: range
    is_last: bool


def stages_of(layers_per_stage: Sequence[int]) -> list[Stage]:
    stages, first = [], 0
    for number, count in enumerate(layers_per_stage):
        stages.append(Stage(number, range(first, first + count), number == len(layers_per_stage) - 1))
        first += count
    return stages


class RankModel:
    def __init__(self, architecture: Architecture, tuning: Tuning, tp: int, conditions: Conditions) -> None:
        shard = fullest_shard(architecture, tp, tuning)
        assert shard.embedding is not None
        assert shard.output is not None
        self.conditions, self._layers = conditions, shard.layer_costs(conditions)
        self._frozen_layers = shard.frozen_layers
        self._blocks = dict(zip(chain(*architecture.layer_kinds), chain(*shard.layers), strict=True)).values()
        self._quantised = [each for each in shard.parameters() if isinstance(each, QuantisedParameter)]
        self.largest_quantised = max((math.prod(each.pieces[0].whole_shape) for each in self._quantised), default=0)
        self.embedding, self.head = size_of([shard.embedding.weight]), size_of([shard.output.head.weight])
        self.tower = size_of(shard.tower.parameters() if shard.tower else [])
        self.tied = shard.output.head.weight is shard.embedding.weight
        self.costs, self.temporary_bytes = functools.cache(self._costs), functools.cache(self._temporary_bytes)

    def _costs(self, layers: range) -> Costs:
        return total(self._layers[layers.start : layers.stop])

    def _temporary_bytes(self, tokens: int) -> float:
        """The most that a block's backward pass needs."""
        dequantised = max((each.size for each in self._quantised), default=0) * self.conditions.working_bytes
        return max(block.temporary_bytes(tokens, self.conditions) for block in self._blocks) + dequantised

    def size(self, stage: Stage) -> Size:
        size, is_first = self.costs(stage.layers).size, stage.number == 0
        ends = [self.embedding, self.tower] * is_first + [self.head] * (stage.is_last and not (self.tied and is_first))
        return size._replace(
            weights=size.weights + sum(end.weights for end in ends),
            trained=size.trained + sum(end.trained for end in ends),
        )

    def with_backward(self, stage: Stage) -> range:
        """Its layers that gradients reach."""
        return stage.layers[max(0, self._frozen_layers - stage.layers.start) :]

    def recomputing(self, stage: Stage, recomputed: Recomputed) -> tuple[range, range]:
        """Its layers that run again, and those that recompute only what is cheap."""
        layers = self.with_backward(stage)
        return layers[: recomputed.whole], layers[recomputed.whole :][: recomputed.cheap]

    def offloading(self, stage: Stage, recomputed: Recomputed) -> range:
        """Its layers whose inputs go to host memory."""
        return self.with_backward(stage)[: min(recomputed.whole, recomputed.offloaded)]

    def is_frozen(self, stage: Stage) -> bool:
        """Whether it only runs forward, as nothing trains in or before it."""
        return not (stage.is_last or self.with_backward(stage) or self.size(stage).trained)


@functools.lru_cache(maxsize=32)
def rank_model(architecture: Architecture, tuning: Tuning, tp: int, conditions: Conditions) -> RankModel:
    return RankModel(architecture, tuning, tp, conditions)
