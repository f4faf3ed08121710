"""What a plan is predicted to take in time, memory and bytes between nodes, and what ZeRO-3 would take at best."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...models.decoder import Recomputed
from ...parallel.comm.channels import RECEIVES_AHEAD
from ...parallel.data.buckets import BUCKET_ELEMENTS, gather_bucket_elements
from ...parallel.mesh import Layout
from ...parallel.pipeline.schedule import micro_batches_in_flight
from ...parallel.pipeline.simulator import Load, Simulation, StageTimes, simulate
from ..spec.cluster import Cluster
from ..spec.plan import Plan
from ..spec.workload import Workload
from . import memory, timing
from .candidate import Candidate, Stage, stages_of
from .memory import HostBytes
from .routes import most_from_one_node
from .traffic import GRADIENT_BYTES, NodeTraffic, step_traffic


@dataclass(frozen=True)
class Estimate:
    """Each value is worked out when it is first asked for."""

    candidate: Candidate
    plan: Plan

    @classmethod
    def of(cls, workload: Workload, cluster: Cluster, plan: Plan) -> "Estimate":
        return cls(Candidate(workload, cluster, plan.layout, **plan.choices), plan)

    @property
    def nodes(self) -> int:
        return len(self.candidate.cluster.node_sizes)

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.plan.layers_per_stage)

    @functools.cached_property
    def stage_times(self) -> list[StageTimes]:
        choices = zip(self.stages, self.plan.recomputed, self.plan.lag_by_stage, strict=True)
        return [timing.stage_times(self.candidate, stage, recomputed, lag > 0) for stage, recomputed, lag in choices]

    @functools.cached_property
    def step_seconds(self) -> float:
        updates = [timing.update_seconds(self.candidate, stage) for stage in self.stages]
        return self.step_seconds_with(self.stage_times, updates)

    def step_seconds_with(self, stage_times: Sequence[StageTimes], update_seconds: Sequence[float]) -> float:
        """The links' part is predicted, and the stages' own times are given."""
        candidate = self.candidate
        ends = self._simulate(stage_times).ends
        reductions = timing.replica_seconds(candidate, self.stages, GRADIENT_BYTES)
        reduced = 0.0
        for stage, times, lag in zip(self.stages, stage_times, self.plan.lag_by_stage, strict=True):
            # A bucket is reduced once the last micro-batch's weight gradients have filled it.
            buckets = max(1, candidate.model.size(stage).trained / BUCKET_ELEMENTS)
            whole, filling = reductions[stage.number], times.weight_gradient + times.input_gradient * (lag == 0)
            reduced = max(reduced, ends[stage.number] + whole - min(whole, filling) * (1 - 1 / buckets))
        return reduced + timing.tied_seconds(candidate) + max(update_seconds)

    @property
    def least_seconds(self) -> float:
        """What the busiest stage or link needs. It bounds `step_seconds`, and takes no simulation."""
        candidate, hops = self.candidate, timing.hops(self.candidate, self.stages)
        sends = [
            (ends, hop.seconds)
            for stage, hop in zip(self.stages, hops, strict=False)
            if hop.nodes
            for ends in (hop.nodes, hop.nodes[::-1])[: 1 if candidate.model.is_frozen(stage) else 2]
        ]
        passes = len(candidate.micro_batches) * max(most_from_one_node(sends), *map(sum, self.stage_times))
        reductions = timing.replica_seconds(candidate, self.stages, GRADIENT_BYTES)
        return max(passes, *map(sum, zip(self._gather_seconds, reductions, strict=True)))

    @property
    def compute_seconds(self) -> float:
        """The mean over stages."""
        passes = len(self.candidate.micro_batches) * sum(map(sum, self.stage_times))
        return (passes + sum(timing.update_seconds(self.candidate, stage) for stage in self.stages)) / len(self.stages)

    @functools.cached_property
    def peak_bytes(self) -> list[float]:
        """By stage."""
        plan, in_flight = self.plan, micro_batches_in_flight(self.plan.warmup_by_link)
        choices = zip(self.stages, in_flight, plan.recomputed, plan.lag_by_stage, strict=True)
        return [memory.peak_bytes(self.candidate, *choice, plan.large_head_chunks) for choice in choices]

    @functools.cached_property
    def shortfall(self) -> tuple[float, Stage]:
        """The bytes by which the worst stage exceeds what can be used of its device, and that stage."""
        usable = map(memory.usable_bytes, self.candidate.devices)
        excess = [peak - room for peak, room in zip(self.peak_bytes, usable, strict=True)]
        return max(excess), self.stages[excess.index(max(excess))]

    @functools.cached_property
    def host_bytes(self) -> list[HostBytes]:
        """Of one rank, by stage."""
        choices = zip(self.stages, micro_batches_in_flight(self.plan.warmup_by_link), self.plan.recomputed, strict=True)
        return [memory.host_bytes(self.candidate, *choice) for choice in choices]

    @functools.cached_property
    def host_bytes_by_node(self) -> dict[int, HostBytes]:
        return memory.host_bytes_by_node(self.candidate, self.host_bytes)

    @property
    def host_bytes_to_fit(self) -> float:
        """What should be free on the fullest node."""
        return max(node.needed for node in self.host_bytes_by_node.values()) / memory.USABLE_HOST_SHARE

    @property
    def host_shortage(self) -> tuple[float, float] | None:
        """What a node needs and has, if that is too little. Without offloading, the estimate is too rough to tell."""
        if not self.plan.offloads:
            return None
        cluster = self.candidate.cluster
        for node, device in zip(cluster.node_of_rank, cluster.devices, strict=True):
            if (needed := self.host_bytes_by_node[node].needed / memory.USABLE_HOST_SHARE) > device.host_memory:
                return needed, device.host_memory
        return None

    @property
    def fits(self) -> bool:
        return self.shortfall[0] <= 0 and not self.host_shortage

    @property
    def link_bytes(self) -> float:
        """The most that goes from one node to one other."""
        return max(self._traffic.values(), default=0)

    @property
    def sent_bytes(self) -> float:
        """The most that one node sends to all others."""
        return most_from_one_node(self._traffic.items())

    @functools.cached_property
    def _traffic(self) -> NodeTraffic:
        return step_traffic(self.candidate, self.stages, self.plan.recompute_by_stage)

    def _simulate(self, stage_times: Sequence[StageTimes]) -> Simulation:
        candidate, mean = self.candidate, self.candidate.mean
        loads = [Load(tokens.length / mean.length, tokens.length / mean.length) for tokens in candidate.micro_batches]
        frozen = sum(map(candidate.model.is_frozen, self.stages))
        schedule = self.plan.schedule(len(loads), frozen)
        forwards = [times.forward * loads[0].work for times in stage_times]
        starts = list(map(self._wait_for_weights, self.stages, forwards))
        hops = timing.hops(candidate, self.stages)
        return simulate(schedule, stage_times, hops, RECEIVES_AHEAD, loads, frozen, starts)

    @functools.cached_property
    def _gather_seconds(self) -> list[float]:
        """By stage."""
        candidate = self.candidate
        seconds = timing.replica_seconds(candidate, self.stages, candidate.workload.value_bytes)
        return [seconds[stage.number] * (candidate.model.size(stage).trained > 0) for stage in self.stages]

    def _wait_for_weights(self, stage: Stage, forward_seconds: float) -> float:
        """The earliest that a stage's first forward pass could start, and find all its new weights there in time."""
        if not (gather := self._gather_seconds[stage.number]):
            return 0
        trained = self.candidate.model.size(stage).trained
        needed = gather_bucket_elements(trained) / 2  # the rest of a block's last bucket
        start = computed = 0.0
        for weights, share in self._parts_of_forward_pass(stage):
            if weights:
                needed += weights
                start = max(start, gather * min(1, needed / trained) - computed)
            computed += share * forward_seconds
        return start

    def _parts_of_forward_pass(self, stage: Stage) -> list[tuple[float, float]]:
        """The embedding, each block and the head: the trained weights that it adds, and its share of the time."""
        model, headless, in_blocks = self.candidate.model, stage._replace(is_last=False), 1.0
        if stage.is_last:
            without = timing.stage_times(self.candidate, headless, self.plan.recomputed[stage.number], deferring=False)
            in_blocks = without.forward / self.stage_times[stage.number].forward
        layers = [model.costs(range(layer, layer + 1)).size.trained for layer in stage.layers]
        blocks = [(weights / 2, in_blocks / (2 * len(layers))) for weights in layers for _ in range(2)]
        before_head = model.size(headless).trained
        return [(before_head - sum(layers), 0), *blocks, (model.size(stage).trained - before_head, 1 - in_blocks)]


class Zero3(NamedTuple):
    step_seconds: float
    link_bytes: int


def zero3(workload: Workload, cluster: Cluster, rows_per_device: int) -> Zero3:
    """Each round of micro-batches gathers all weights twice and reduces the gradients, over a ring of all ranks.

    It is granted Shardline's kernels, no padding, enough memory, and a perfect overlap of its transfers. Every layer is
    recomputed, as LLaMA-Factory does by default.
    """
    ranks, layers = len(cluster.node_of_rank), workload.architecture.layers
    rows = -(-len(workload.step) // ranks)
    tokens = -(-rows_per_device * workload.tokens // len(workload.step))
    candidate = Candidate(workload, cluster, Layout(1, 1, ranks, tuple(range(ranks))), micro_batch_tokens=int(tokens))
    (stage,) = stages_of([layers])
    size = candidate.model.size(stage)
    one_round = 2 * size.weight_bytes(workload.value_bytes) + size.trained * workload.value_bytes
    sent = -(-rows // rows_per_device) * one_round * (ranks - 1) / ranks
    one_node = len(cluster.node_sizes) == 1
    transfers = sent / (cluster.inside if one_node else cluster.between).collectives.rate
    times = timing.stage_times(candidate, stage, Recomputed(layers), deferring=False)
    passes = len(candidate.micro_batches) * sum(times)
    return Zero3(max(transfers, passes) + timing.update_seconds(candidate, stage), 0 if one_node else round(sent))
