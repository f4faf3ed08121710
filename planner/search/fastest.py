"""Finds the fastest plans, or the smallest, among all layouts and choices."""

import gc
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ..cost import memory
from ..cost.candidate import Candidate, stages_of
from ..cost.estimate import Estimate
from ..spec.choices import CHOICES
from ..spec.cluster import Cluster
from ..spec.plan import PlanConstraints
from ..spec.workload import Workload
from .best_first import fastest_of
from .branches import branch_of
from .layouts import layouts
from .scheduler import Scheduler

WORTH_OFFLOADING = 0.95  # the share to which it must cut the time, as the host's speed is only assumed
# Of the longest row, the tokens for which it is worth trying another CP rank.
FEWEST_GPU_SHARE = 2048
FEWEST_CPU_SHARE = 256


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The search makes many objects and few cycles. Each look for those would go through all of torch's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def fastest_plans(
    workload: Workload, cluster: Cluster, constraints: PlanConstraints, count: int, to_beat: float = math.inf
) -> list[Estimate]:
    """On all of the cluster's ranks: the best plan of up to `count` layouts that fit, the fastest first.

    With a time `to_beat` it is quicker, and has no use for the last resort.
    """
    for last_resort in _input_choices(cluster, constraints) if to_beat == math.inf else [False]:
        candidates = list(_candidates(workload, cluster, constraints))
        if last_resort and "micro_batch_tokens" not in constraints.choices:
            smaller = (each for each in candidates if each.micro_batch_tokens < workload.longest)
            candidates = [*_with_one_row(workload, cluster, constraints), *smaller]
        roomy = list(filter(_has_room_for_state, candidates))
        on_device, on_host = (
            [branch_of(each, constraints, last_resort) for each in roomy if each.offload_optimizer == kind]
            for kind in (False, True)
        )
        plain = fastest_of(on_device, count, to_beat)
        limit = WORTH_OFFLOADING * plain[0].step_seconds if plain else to_beat
        better = {estimate.plan.layout: estimate for estimate in fastest_of(on_host, count, limit)}
        if ranking := [*better.values(), *(estimate for estimate in plain if estimate.plan.layout not in better)]:
            return ranking[:count]
    return []


def smallest_plan(workload: Workload, cluster: Cluster, constraints: PlanConstraints) -> Estimate:
    """The one that comes closest to fitting. The constraints must allow some layout on these ranks."""
    plans = _shallowest(_leanest(workload, cluster, constraints), cluster, constraints)
    return min(plans, key=lambda estimate: (bool(estimate.host_shortage), estimate.shortfall[0]))


def anything_fits(workload: Workload, cluster: Cluster, constraints: PlanConstraints) -> bool:
    candidates = filter(_has_room_for_state, _leanest(workload, cluster, constraints))
    return any(estimate.fits for estimate in _shallowest(candidates, cluster, constraints))


def _with_one_row(workload: Workload, cluster: Cluster, constraints: PlanConstraints) -> Iterator[Candidate]:
    tokens = constraints.choices.get("micro_batch_tokens", workload.longest)
    return _candidates(workload, cluster, constraints.choosing(micro_batch_tokens=tokens))


def _leanest(workload: Workload, cluster: Cluster, constraints: PlanConstraints) -> Iterator[Candidate]:
    """With one row a micro-batch, or in the shortest segments."""
    yield from _with_one_row(workload, cluster, constraints)
    cutting = (each for each in _candidates(workload, cluster, constraints) if each.cuts_rows)
    yield from {(each.layout, *(each.choices | {"micro_batch_tokens": 0}).values()): each for each in cutting}.values()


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
    most_cp = constraints.cp or max(1, workload.longest // (FEWEST_GPU_SHARE if cluster.on_gpu else FEWEST_CPU_SHARE))
    for layout in layouts(workload.architecture, cluster, constraints, most_cp):
        partial = [constraints.choices]
        for name in (name for name in CHOICES if name not in constraints.choices):
            options = CHOICES[name].metadata["options"]
            partial = [{**each, name: value} for each in partial for value in options(workload, cluster, layout, each)]
        yield from (Candidate(workload, cluster, layout, **choices) for choices in partial)
