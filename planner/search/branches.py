"""A candidate's plans as a tree. Each level takes more work than the one above, and has a closer bound."""

import itertools
from collections.abc import Iterator

from ..cost.bounds import least_step_seconds
from ..cost.candidate import Candidate
from ..cost.estimate import Estimate
from ..spec.plan import PlanConstraints
from .best_first import Branch
from .scheduler import Scheduler


def branch_of(candidate: Candidate, constraints: PlanConstraints, may_offload_inputs: bool) -> Branch:
    # What these gain is the least certain.
    extras = candidate.tp_comm_overlap + candidate.token_pipelining + (candidate.layout.cp > 1)

    def parts() -> Iterator[Branch]:
        scheduler = Scheduler(candidate, constraints, may_offload_inputs)
        if (shallowest := scheduler.shallowest()).fits:
            yield from _next_warmup(scheduler, itertools.chain([shallowest], scheduler.deeper(shallowest)), extras)

    return Branch(candidate.layout, least_step_seconds(candidate), extras, parts())


def _next_warmup(scheduler: Scheduler, warmups: Iterator[Estimate], extras: int) -> Iterator[Branch]:
    """One branch for the next of them and all that follow, if there is any."""
    if (plain := next(warmups, None)) is None:
        return
    layout, least = plain.plan.layout, scheduler.least_seconds_from(plain)

    def parts() -> Iterator[Branch]:
        for deferrals, estimate in enumerate([plain, *scheduler.deferring(plain)]):
            yield Branch(layout, estimate.least_seconds, extras + deferrals, [estimate])
        yield Branch(layout, least, extras + 1, _next_warmup(scheduler, warmups, extras + 1))

    yield Branch(layout, least, extras, parts())
