"""What the cost models start from: a workload on a cluster, with a layout and a plan's choices, as one rank has it."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...models.architecture import Architecture
from ...models.decoder import Recomputed
from ...models.layers.costs import Conditions, Costs, Size, size_of, total
from ...models.shards import fullest_shard
from ...models.tuning import Tuning
from ...parallel.mesh import Layout
from ...parallel.tensor.quantised import FourBitParameter, QuantisedParameter
from ..spec.choices import Choices
from ..spec.cluster import Cluster, Device
from ..spec.workload import TokenCounts, Workload, micro_batches_of
from .routes import Routes, routes_of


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
    """The model's parts as the fullest rank of a TP group has them, summed over any stage."""

    def __init__(self, architecture: Architecture, tuning: Tuning, tp: int, conditions: Conditions) -> None:
        shard = fullest_shard(architecture, tp, tuning)
        assert shard.embedding is not None
        assert shard.output is not None
        self.conditions, self._layers = conditions, shard.layer_costs(conditions)
        self._frozen_layers = shard.frozen_layers
        self._one_of_each_kind = dict(zip(architecture.layer_kinds, shard.layers, strict=True)).values()
        self._quantised = [each for each in shard.parameters() if isinstance(each, QuantisedParameter)]
        self._four_bit = [each for each in self._quantised if isinstance(each, FourBitParameter)]
        self.largest_quantised = max((each.sources()[0].size for each in self._quantised), default=0)
        self.embedding, self.head = size_of([shard.embedding.weight]), size_of([shard.output.head.weight])
        self.tower = size_of(shard.tower.parameters() if shard.tower else [])
        self.tied = shard.output.head.weight is shard.embedding.weight
        self.costs, self.temporary_bytes = functools.cache(self._costs), functools.cache(self._temporary_bytes)

    def _costs(self, layers: range) -> Costs:
        return total(self._layers[layers.start : layers.stop])

    def _temporary_bytes(self, tokens: int) -> float:
        """The most that a layer's backward pass needs."""
        dequantised = max((each.size for each in self._four_bit), default=0) * self.conditions.working_bytes
        return max(layer.temporary_bytes(tokens, self.conditions) for layer in self._one_of_each_kind) + dequantised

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


@dataclass(frozen=True, eq=False)
class Candidate(Choices):
    workload: Workload
    cluster: Cluster
    layout: Layout

    @functools.cached_property
    def model(self) -> RankModel:
        workload, generation = self.workload, min(device.generation for device in self.devices)
        mixed_rows = 0 if workload.uniform else workload.longest_sequence
        conditions = Conditions(workload.value_bytes, self.cluster.fused, generation, self.mlp_chunk_tokens, mixed_rows)
        return rank_model(workload.architecture, workload.tuning, self.layout.tp, conditions)

    @functools.cached_property
    def routes(self) -> Routes:
        return routes_of(self.layout, self.cluster.node_of_rank)

    @functools.cached_property
    def devices(self) -> list[Device]:
        """By stage. Its ranks wait for each other and hold the same, so the weakest in each respect counts."""
        size, devices = self.layout.tp * self.layout.dp, [self.cluster.devices[rank] for rank in self.layout.rank_order]
        stages = (set(devices[start : start + size]) for start in range(0, len(devices), size))
        return list(map(_weakest, stages))

    def deep_levels(self, layer: int = 0) -> int:
        """DeepStack's, that are still to be added before this layer."""
        return max(0, self.workload.architecture.deep_levels - layer) if self.workload.media else 0

    @functools.cached_property
    def micro_batches(self) -> list[TokenCounts]:
        return micro_batches_of(self.workload, self.layout.dp, self.micro_batch_tokens)

    @functools.cached_property
    def mean(self) -> TokenCounts:
        return TokenCounts(*(sum(values) / len(values) for values in zip(*self.micro_batches, strict=True)))

    @functools.cached_property
    def heaviest_step(self) -> tuple[int, int]:
        """The most tokens in a micro-batch, and the most micro-batches, that the data can give a replica."""
        longest, rows = self.workload.longest, -(-len(self.workload.step) // self.layout.dp)
        rows_together = max(1, self.micro_batch_tokens // longest)
        tokens = min(rows_together, rows) * longest if self.workload.uniform else self.micro_batch_tokens
        return max(longest, min(tokens, rows * longest)), -(-rows // rows_together)


def _weakest(devices: Collection[Device]) -> Device:
    smallest = min(devices, key=lambda device: (device.memory, device.name))
    return Device(*map(min, zip(*devices, strict=True)))._replace(name=smallest.name)
