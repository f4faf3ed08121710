"""A best-first search for the fastest plans. Nothing is worked out for a branch that could not enter the ranking."""

import heapq
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from ...parallel.mesh import Layout
from ..cost.estimate import Estimate

WORTHWHILE = 0.995  # what is found later must cut the time to this share


class Branch(NamedTuple):
    """Some plans of one layout."""

    layout: Layout
    least_seconds: float  # that any of them takes
    extras: int  # in memory or in uncertainty. Each makes it wait until it promises to be worthwhile
    parts: "Iterable[Branch | Estimate]"  # a generator, so that they cost nothing until they are wanted


def fastest_of(branches: Iterable[Branch], count: int, limit: float) -> list[Estimate]:
    """The best plan of up to `count` layouts, if it beats `limit`. The fastest comes first."""
    waiting: list[tuple[float, int, Branch]] = []
    ranking: list[Estimate] = []
    arrivals = itertools.count()

    def to_beat(layout: Layout) -> float:
        rivals = [*(each for each in ranking if each.plan.layout == layout), *ranking[count - 1 :]]
        return min([limit, *(WORTHWHILE * rival.step_seconds for rival in rivals)])

    parts: Iterable[Branch | Estimate] = branches
    while True:
        for part in parts:
            if isinstance(part, Branch):
                heapq.heappush(waiting, (part.least_seconds / WORTHWHILE**part.extras, next(arrivals), part))
            elif part.step_seconds < to_beat(part.plan.layout):
                others = (each for each in ranking if each.plan.layout != part.plan.layout)
                ranking = sorted([*others, part], key=lambda each: each.step_seconds)[:count]
        if not waiting:
            return ranking
        *_, branch = heapq.heappop(waiting)
        parts = branch.parts if branch.least_seconds < to_beat(branch.layout) else ()
