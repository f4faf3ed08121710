"""A replica's micro-batches: those of a typical step, for the time, and the heaviest, for the memory."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...corpus.batches.order import regroup, replica_shares
from ...parallel.pipeline.simulator import Load
from .workload import TokenCounts, Workload


class TypicalStep:
    """The passes of the replica with the most to do, as the engine makes them. Many candidates share them."""

    def __init__(self, workload: Workload, dp: int, limit: int, cuts: bool) -> None:
        rows, time_of = _dearest_share(workload, dp), workload.flops.time_of
        (groups,) = regroup([round(row.length) for row in rows], workload.flops.of_length, 1, limit)
        micro_batches = [tuple(map(rows.__getitem__, group)) for group in groups]
        passes = {each: _passes(workload, each, limit, cuts) for each in set(micro_batches)}
        self.passes = sum(len(passes[each]) for each in micro_batches)
        self.mean = mean = TokenCounts(*(sum(values) / self.passes for values in zip(*rows, strict=True)))
        loads = {
            each: [
                Load(time_of(*own[:2]) / time_of(*mean[:2]), own.length / mean.length, at > 0)
                for at, own in enumerate(parts)
            ]
            for each, parts in passes.items()
        }
        self.loads = [loads[each] for each in micro_batches]  # by micro-batch and segment, in proportion to the mean
        # The passes that the last stage runs forward before its first backward one.
        self.lead = list(itertools.islice(itertools.chain(*self.loads), max(map(len, loads.values()))))
        self.least_size = min(load.size / load.work for own in loads.values() for load in own)  # for its work
        works = {each: np.array([load.work for load in own]) for each, own in loads.items()}
        # At n: the work of the n lightest passes together.
        self.lightest = np.append(0, np.sort(np.concatenate([works[each] for each in micro_batches])).cumsum())


def _passes(workload: Workload, rows: Sequence[TokenCounts], limit: int, cuts: bool) -> list[TokenCounts]:
    whole = TokenCounts(*map(sum, zip(*rows, strict=True)))
    if not cuts or whole.length <= limit:
        return [whole]
    lengths = workload.segments_of(whole.length, limit)
    ends = itertools.pairwise(itertools.accumulate(lengths[: len(lengths) // workload.together], initial=0))
    squares, tokens = [stop**2 - start**2 for start, stop in ends] * workload.together, sum(lengths)
    return [
        TokenCounts(whole.length * length / tokens, whole.squares * own / sum(squares), whole.labels * length / tokens)
        for length, own in zip(lengths, squares, strict=True)
    ]


@functools.lru_cache(maxsize=64)
def _dearest_share(workload: Workload, dp: int) -> list[TokenCounts]:
    costs = workload.row_flops
    dearest = max(replica_shares(costs, dp), key=lambda share: sum(map(costs.__getitem__, share)))
    return [workload.step[index] for index in dearest]


class Held(NamedTuple):
    """The most that a stage has between their forward and their backward passes."""

    passes: int
    tokens: int
    cut_rows: int  # the tokens of the rows in segments that those passes belong to


class HeaviestStep:
    """Micro-batches of which the first so many are at least as large as any so many that a replica gets in a step."""

    def __init__(self, workload: Workload, dp: int, limit: int, cuts: bool) -> None:
        rows, left = _heaviest_share(workload, dp)
        self.micro_batches: list[int] = []  # their tokens
        full = max(1, limit // rows[0]) * rows[0] if workload.uniform else limit
        for row in itertools.chain(itertools.takewhile(lambda row: row > limit, rows), itertools.repeat(full)):
            self.micro_batches.append(min(row, left))
            if (left := left - row) <= 0:
                break
        self._passes = functools.cache(lambda row: workload.segments_of(row, limit) if cuts and row > limit else [row])
        self.tokens = max(*self._passes(self.micro_batches[0]), min(limit, self.micro_batches[0]))  # the largest pass
        self._any_cuts = cuts and not workload.uniform
        self.held = functools.cache(self._held)

    def _held(self, in_flight: int) -> Held:
        """The first row's segments go backward from its last, while the next row's come in from its first."""
        first, *others = map(self._passes, self.micro_batches[: 1 + in_flight])
        lead = len(others[0]) if others else 0
        rows = zip(others, itertools.accumulate(map(_tokens_if_cut, others)), strict=True)
        following = list(itertools.islice(((each, total) for own, total in rows for each in own), lead + in_flight))
        tokens = list(itertools.accumulate((each for each, _ in following), initial=0))
        cut_rows = [0, *(total for _, total in following)]
        all_later, all_cut = sum(map(sum, others)), sum(map(_tokens_if_cut, others))

        def when(left: int, own: int) -> Held:
            needed = max(0, lead - left)
            passes = min(len(following), needed + in_flight - 1)
            later, begun = tokens[passes], cut_rows[passes]
            if self._any_cuts:  # after shorter rows, any pass may be a first segment
                later = min(all_later, tokens[needed] + (in_flight - 1) * self.tokens)
                begun = min(all_cut, later + cut_rows[min(1, passes)])
            return Held(left + passes, own + later, _tokens_if_cut(first) + begun)

        return Held(*map(max, zip(*itertools.starmap(when, enumerate(itertools.accumulate(first), 1)), strict=True)))


def _tokens_if_cut(passes: Sequence[int]) -> int:
    return sum(passes) if passes[1:] else 0


@functools.lru_cache(maxsize=64)
def _heaviest_share(workload: Workload, dp: int) -> tuple[Sequence[int], int]:
    """The longest that a replica's first, second and later rows can be, and the most tokens that they have in all.

    Rows go longest first to the replica with the least. So each gets one of the first, and none while above the mean.
    """
    rows, cost = workload.heaviest or [workload.longest] * len(workload.step), workload.flops.of_length
    own, by_cost = [rows[0], *rows[dp:]], sum(map(cost, rows)) // (dp * cost(1)) + rows[0]
    return own, min(sum(own), by_cost, -(-len(rows) // dp) * rows[0])


typical_step_of = functools.lru_cache(maxsize=2048)(TypicalStep)
heaviest_step_of = functools.lru_cache(maxsize=2048)(HeaviestStep)
