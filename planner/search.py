"""Finds the fastest plans. Candidates are tried from the most promising, until none that is left could win."""

import math
from collections.abc import Iterator

from ..models.decoder import Recomputed
from ..parallel.mesh import Layout
from ..parallel.splits import deal
from . import timing
from .candidate import Candidate
from .cluster import Cluster
from .estimate import Estimate
from .layout import layouts
from .plan import Wishes
from .rank_model import stages_of
from .scheduler import Scheduler
from .workload import Workload

# Larger micro-batches take more memory, and are no faster.
MOST_GPU_TOKENS = 16384
MOST_CPU_TOKENS = 1024
FEWEST_TOKENS = 64
WORTHWHILE = 0.995  # what takes more memory must cut the time to this share


def fastest_plans(workload: Workload, cluster: Cluster, wishes: Wishes, count: int) -> list[Estimate]:
    """On all of the cluster's ranks: the best plan of up to `count` layouts that fit, the fastest first."""
    candidates = [
        Candidate(workload, cluster, layout, tokens)
        for layout in layouts(workload.architecture, cluster, wishes)
        for tokens in _micro_batch_sizes(workload, cluster, layout, wishes)
    ]
    best: dict[Layout, Estimate] = {}
    ranking: list[Estimate] = []
    for least, candidate in sorted(zip(map(_least_seconds, candidates), candidates, strict=True), key=lambda c: c[0]):
        rivals = filter(None, [best.get(candidate.layout), *ranking[count - 1 :]])
        to_beat = min((rival.step_seconds for rival in rivals), default=math.inf)
        if found := _scheduled(Scheduler(candidate, wishes), least, to_beat) if least < WORTHWHILE * to_beat else None:
            best[candidate.layout] = found
            ranking = sorted(best.values(), key=lambda estimate: estimate.step_seconds)[:count]
    return ranking


def smallest_plan(workload: Workload, cluster: Cluster, wishes: Wishes) -> Estimate | None:
    """The one that comes closest to fitting. None if the wishes allow no layout on these ranks."""
    tokens = wishes.micro_batch_tokens or workload.longest
    plans = (
        Scheduler(Candidate(workload, cluster, layout, tokens), wishes).shallowest()
        for layout in layouts(workload.architecture, cluster, wishes)
    )
    return min(plans, key=lambda estimate: estimate.shortfall[0], default=None)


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


def _micro_batch_sizes(workload: Workload, cluster: Cluster, layout: Layout, wishes: Wishes) -> Iterator[int]:
    """From the largest, each about two thirds of the last."""
    if wishes.micro_batch_tokens:
        yield wishes.micro_batch_tokens
        return
    unit = workload.longest if workload.uniform else 1
    all_rows = -(-len(workload.step) // layout.dp) * workload.longest
    most = max(1, min(MOST_GPU_TOKENS if cluster.on_gpu else MOST_CPU_TOKENS, all_rows) // unit)
    fewest = max(FEWEST_TOKENS, workload.tokens / len(workload.step)) / unit
    yield most * unit
    ladder = sorted({factor << shift for factor in (1, 3) for shift in range(most.bit_length())}, reverse=True)
    yield from (size * unit for size in ladder if fewest <= size < most)


def _least_seconds(candidate: Candidate) -> float:
    """With perfect balance, nothing recomputed and no waiting."""
    layout, layers = candidate.layout, candidate.workload.architecture.layers
    stages = stages_of([len(deal(layers, layout.pp, stage)) for stage in range(layout.pp)])
    times = [timing.stage_times(candidate, stage, Recomputed(), deferring=False) for stage in stages]
    slowest = min(device.flops for device in candidate.devices)
    fastest = max(device.flops for device in candidate.devices)
    filling = sum(stage.forward for stage in times[:-1])
    return (filling + len(candidate.micro_batches) * sum(map(sum, times)) / layout.pp) * slowest / fastest
