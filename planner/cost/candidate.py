"""A workload on a cluster, with a layout and a plan's choices: what the cost models start from."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from ...models.layers.costs import Conditions
from ...parallel.mesh import Layout
from ..spec.choices import Choices
from ..spec.cluster import Cluster, Device
from ..spec.workload import TokenCounts, Workload, micro_batches_of
from .rank_model import RankModel, rank_model
from .routes import Routes, routes_of


@dataclass(frozen=True, eq=False)
class Candidate(Choices):
    workload: Workload
    cluster: Cluster
    layout: Layout

    @functools.cached_property
    def model(self) -> RankModel:
        workload, generation = self.workload, min(device.generation for device in self.devices)
        conditions = Conditions(workload.value_bytes, self.cluster.fused, generation, self.mlp_chunk_tokens)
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
