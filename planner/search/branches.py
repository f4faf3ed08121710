"""All plans as a tree: ladders, their candidates, and schedules. Each level takes more work, and has a closer bound."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, takewhile
from typing import NamedTuple

from ..cost.bounds import is_no_slower, least_busy_seconds, least_step_seconds
from ..cost.candidate import Candidate
from ..cost.estimate import Estimate
from .best_first import Branch
from .candidates import Space, has_room_for_state, ladders
from .scheduler import Scheduler


class Tree(NamedTuple):
    space: Space
    offloads_optimizer: bool
    last_resort: bool  # layers' inputs may be offloaded, and no micro-batch exceeds a row

    def branches(self) -> Iterator[Branch]:
        candidates = self.space.up_to_one_row if self.last_resort else self.space.candidates
        for layout in self.space.layouts():
            for ladder in ladders(candidates(layout)):
                largest = ladder[0]
                comes_later = largest.mlp_chunk_tokens and self.space.may_choose("mlp_chunk_tokens")
                if not comes_later and self._is_of_use(largest):
                    parts = map(self._branch_of, takewhile(self._is_of_use, ladder))
                    yield Branch(layout, least_busy_seconds(largest), _extras(largest), parts)

    def _is_of_use(self, candidate: Candidate) -> bool:
        """If not, nor is it with smaller passes. Overlap saves no memory, so it must save time."""
        if candidate.offload_optimizer != self.offloads_optimizer or not has_room_for_state(candidate):
            return False
        optional = candidate.tp_comm_overlap and self.space.may_choose("tp_comm_overlap")
        return not (optional and is_no_slower(replace(candidate, tp_comm_overlap=False), candidate))

    def _branch_of(self, candidate: Candidate) -> Branch:
        least = least_step_seconds(candidate)
        return Branch(candidate.layout, least, _extras(candidate), self._schedules(candidate))

    def _schedules(self, candidate: Candidate) -> Iterator[Branch]:
        yield from map(self._branch_of, self.space.chunked(candidate))  # they only add work, so its bound holds
        scheduler = Scheduler(candidate, self.space.constraints, self.last_resort)
        if (shallowest := scheduler.shallowest()).fits:
            yield from _next_warmup(scheduler, chain([shallowest], scheduler.deeper(shallowest)), _extras(candidate))


def _extras(candidate: Candidate) -> int:
    """What these gain is the least certain."""
    return candidate.tp_comm_overlap + candidate.token_pipelining + (candidate.layout.cp > 1)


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
