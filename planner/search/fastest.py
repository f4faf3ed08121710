"""Finds the fastest plans. Candidates are tried from the most promising, until none that is left could win."""

import itertools
import math
from collections.abc import Iterable, Iterator

from ...models.decoder import Recomputed
from ...parallel.mesh import Layout
from ...parallel.partition import partition
from ..cost import memory, timing
from ..cost.candidate import Candidate, stages_of
from ..cost.estimate import Estimate
from ..spec.choices import CHOICES
from ..spec.cluster import Cluster
from ..spec.plan import PlanConstraints
from ..spec.workload import Workload
from .layouts import layouts
from .scheduler import Scheduler

WORTHWHILE = 0.995  # what takes more memory must cut the time to this share
WORTH_OFFLOADING = 0.95  # likewise for the optimizer, whose speed on the host is only assumed


def fastest_plans(workload: Workload, cluster: Cluster, constraints: PlanConstraints, count: int) -> list[Estimate]:
    """On all of the cluster's ranks: the best plan of up to `count` layouts that fit, the fastest first."""
    for last_resort in _input_choices(cluster, constraints):
        candidates = list(_candidates(workload, cluster, constraints))
        if last_resort and "micro_batch_tokens" not in constraints.choices:
            smaller = (each for each in candidates if each.micro_batch_tokens < workload.longest)
            candidates = [*_with_one_row(workload, cluster, constraints), *smaller]
        plain, offloaded = (
            _fastest([each for each in candidates if each.offload_optimizer == kind], constraints, last_resort, count)
            for kind in (False, True)
        )
        limit = WORTH_OFFLOADING * plain[0].step_seconds if plain else math.inf
        better = {estimate.plan.layout: estimate for estimate in offloaded if estimate.step_seconds < limit}
        if ranking := [*better.values(), *(estimate for estimate in plain if estimate.plan.layout not in better)]:
            return ranking[:count]
    return []


def smallest_plan(workload: Workload, cluster: Cluster, constraints: PlanConstraints) -> Estimate:
    """The one that comes closest to fitting. The constraints must allow some layout on these ranks."""
    plans = _shallowest(_with_one_row(workload, cluster, constraints), cluster, constraints)
    return min(plans, key=lambda estimate: (bool(estimate.host_shortage), estimate.shortfall[0]))


def anything_fits(workload: Workload, cluster: Cluster, constraints: PlanConstraints) -> bool:
    candidates = filter(_has_room_for_state, _with_one_row(workload, cluster, constraints))
    return any(estimate.fits for estimate in _shallowest(candidates, cluster, constraints))


def _with_one_row(workload: Workload, cluster: Cluster, constraints: PlanConstraints) -> Iterator[Candidate]:
    tokens = constraints.choices.get("micro_batch_tokens", workload.longest)
    return _candidates(workload, cluster, constraints.choosing(micro_batch_tokens=tokens))


def _shallowest(candidates: Iterable[Candidate], cluster: Cluster, constraints: PlanConstraints) -> Iterator[Estimate]:
    for candidate in candidates:
        for choice in _input_choices(cluster, constraints):
            yield Scheduler(candidate, constraints, choice).shallowest()


def _has_room_for_state(candidate: Candidate) -> bool:
    """In all stages together, which needs no split."""
    (whole,) = stages_of([candidate.workload.architecture.layers])
    return memory.state_bytes(candidate, whole) <= sum(map(memory.usable_bytes, candidate.devices))


def _input_choices(cluster: Cluster, constraints: PlanConstraints) -> list[bool]:
    """Whether the scheduler may offload layers' inputs, which it does only if nothing else fits."""
    return [False, True] if cluster.on_gpu and constraints.offload_layers is None else [False]


def _candidates(workload: Workload, cluster: Cluster, constraints: PlanConstraints) -> Iterator[Candidate]:
    fixed = constraints.choices
    for layout in layouts(workload.architecture, cluster, constraints):
        options = (
            [fixed[name]] if name in fixed else choice.metadata["options"](workload, cluster, layout)
            for name, choice in CHOICES.items()
        )
        for values in itertools.product(*options):
            yield Candidate(workload, cluster, layout, **dict(zip(CHOICES, values, strict=True)))


def _fastest(
    candidates: list[Candidate], fixed: PlanConstraints, may_offload_inputs: bool, count: int
) -> list[Estimate]:
    best: dict[Layout, Estimate] = {}
    ranking: list[Estimate] = []
    bounded = ((_least_seconds(each), each) for each in candidates if _has_room_for_state(each))
    # What TP's overlap gains is the least certain, so it comes last, where it must be worthwhile.
    for least, candidate in sorted(bounded, key=lambda pair: (pair[1].tp_comm_overlap, pair[0])):
        rivals = filter(None, [best.get(candidate.layout), *ranking[count - 1 :]])
        to_beat = min((rival.step_seconds for rival in rivals), default=math.inf)
        scheduler = Scheduler(candidate, fixed, may_offload_inputs)
        if found := _scheduled(scheduler, least, to_beat) if least < WORTHWHILE * to_beat else None:
            best[candidate.layout] = found
            ranking = sorted(best.values(), key=lambda estimate: estimate.step_seconds)[:count]
    return ranking


def _scheduled(scheduler: Scheduler, least: float, to_beat: float) -> Estimate | None:
    """The best of a candidate's schedules, if it beats that time."""

    def promising(estimate: Estimate) -> bool:
        return max(least, estimate.least_seconds) < WORTHWHILE * to_beat

    best, shallowest = None, scheduler.shallowest()
    for plain in (shallowest, *scheduler.deeper(shallowest)) if shallowest.fits else ():
        for estimate in filter(promising, (plain, *scheduler.deferring(plain))):
            if estimate.step_seconds < WORTHWHILE * to_beat:
                best, to_beat = estimate, estimate.step_seconds
    return best


def _least_seconds(candidate: Candidate) -> float:
    """With perfect balance, nothing recomputed and no waiting."""
    layout, layers = candidate.layout, candidate.workload.architecture.layers
    stages = stages_of([len(partition(layers, layout.pp, stage)) for stage in range(layout.pp)])
    times = [timing.stage_times(candidate, stage, Recomputed(), deferring=False) for stage in stages]
    slowest = min(device.flops for device in candidate.devices)
    fastest = max(device.flops for device in candidate.devices)
    filling = sum(stage.forward for stage in times[:-1])
    return (filling + len(candidate.micro_batches) * sum(map(sum, times)) / layout.pp) * slowest / fastest
