"""When a pipeline's stages end their passes: as simulated, and at the earliest."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...parallel.comm.channels import RECEIVES_AHEAD
from ...parallel.pipeline.schedule import micro_batches_in_flight
from ...parallel.pipeline.simulator import Hop, Load, StageTimes, directions, simulate
from ..spec.micro_batches import TypicalStep
from ..spec.plan import Plan

SAMPLED_PASSES = 2500  # forward ones, of all stages together
BELOW_ROUNDING = 1 - 1e-9  # a bound is often exact, but summed in another order

Times = NDArray[np.float64]  # by stage


class Pipeline(NamedTuple):
    times: Sequence[StageTimes]
    hops: Sequence[Hop]
    starts: Sequence[float]
    frozen: int  # the first so many stages get no gradient
    step: TypicalStep

    def ends(self, plan: Plan) -> list[float]:
        """A long step is extrapolated from two even samples of its micro-batches, one twice the size of the other."""
        loads, in_flight = self.step.loads, micro_batches_in_flight(plan.warmup_by_link)
        size = in_flight[0] * max(2, math.ceil(SAMPLED_PASSES / len(in_flight) / in_flight[0]))  # whole rounds
        size = max(2, math.ceil(size * len(loads) / self.step.passes))
        if len(loads) <= 3 * size:
            return self._simulate(plan, loads)
        few, more = ([loads[at * len(loads) // count] for at in range(count)] for count in (size, 2 * size))
        short, longer = (np.array(self._simulate(plan, sample)) for sample in (few, more))
        paced = short + (longer - short) * (self.step.passes - _work(few)) / (_work(more) - _work(few))
        # A stage that is only a little slower than the others shows late.
        return list(map(float, np.maximum(paced, self.earliest_ends(in_flight, plan.lag_by_stage))))

    def earliest_ends(self, in_flight: Sequence[int], longest_lags: Sequence[int]) -> list[float]:
        """Follows the first and the last pass down and back. In between, a stage or a link never rests.

        With all passes `in_flight`, it holds for any warm-up.
        """
        step, count, frozen, lags = self.step, self.step.passes, self.frozen, np.array(longest_lags)
        first_row, last_row, light = step.loads[0], step.loads[-1], step.lightest[1]
        circling = np.array([*[count] * frozen, *in_flight[frozen:]])
        held = np.minimum(circling + len(step.lead) - 1, count)  # all stages hold the lead, so it shortens no trip
        forward, inputs, weights = np.array(self.times).T
        backward = inputs + weights * (lags == 0)
        transfers, latencies = np.array([(0.0, 0.0), *(hop[:2] for hop in self.hops)]).T  # before each stage

        def all_but(some: NDArray[np.int_]) -> Times:
            """The least work of the other passes."""
            return step.lightest[np.maximum(0, count - some)]

        def down(earliest: Times, load: Load) -> Times:
            """When a pass ends going forward, as each stage also waits for the one before."""
            return _in_turn(earliest, np.cumsum(forward * load.work + transfers * load.size + latencies))

        def up(earliest: Times, load: Load) -> Times:
            """Likewise backward."""
            way = np.cumsum(backward * load.work + transfers * load.size + latencies) - backward * load.work
            return _in_turn(earliest[::-1], -way[::-1])[::-1]

        first_down = down(self.starts + forward * first_row[0].work, first_row[0])
        begun, turning = first_down - forward * first_row[0].work, backward * first_row[-1].work
        first_up = up(down(begun + forward * _work([step.lead]), step.lead[-1]) + turning, first_row[-1])
        # When a stage would be done, had it only its forward passes. Some of them must wait for its first gradient.
        held_up = np.maximum(begun + forward * count, first_up - turning + forward * all_but(held))
        steady = held_up + inputs * all_but(held) + weights * all_but(held + lags)
        last_down = down(np.where(held < count, steady, begun + forward * count), last_row[-1])
        by_last_row = last_down + backward * _work([last_row])
        crossings, once_full = 2 * (transfers * step.least_size + latencies), all_but(held - 1) * (held < count)
        by_trips = begun + _circling_seconds(forward + backward, crossings, circling, once_full)
        by_links = first_down + count * np.array(port_seconds(self.hops, frozen)) + backward * light
        by_work = held_up + inputs * count + weights * all_but(lags + (lags > 0))
        last_up = up(np.max([by_last_row, by_trips, by_links, by_work], axis=0), last_row[0])
        ends = np.maximum(last_up + weights * last_row[0].work * (lags > 0), held_up + (inputs + weights) * count)
        return [0.0] * frozen + list(map(float, ends[frozen:] * BELOW_ROUNDING))

    def _simulate(self, plan: Plan, loads: Sequence[Sequence[Load]]) -> list[float]:
        schedule, passes = plan.schedule(list(map(len, loads)), self.frozen), list(chain(*loads))
        return simulate(schedule, self.times, self.hops, RECEIVES_AHEAD, passes, self.frozen, self.starts).ends


def _work(loads: Sequence[Sequence[Load]]) -> float:
    return sum(load.work for load in chain(*loads))


def _in_turn(earliest: Times, way: Times) -> Times:
    """Events that follow each other, at least as far apart as they are along the `way`."""
    times: Times = way + np.maximum.accumulate(earliest - way)
    return times


def _circling_seconds(passes: Times, crossings: Times, in_flight: NDArray[np.int_], work: Times) -> Times:
    """Little's law: only so many are between a stage and a later one, and each needs its trip there and back.

    `work` is what the later stage has to do once it is full.
    """
    way = np.cumsum(passes + crossings)
    trips, between = way - (way - passes)[:, None], np.maximum(1, in_flight[:, None] - in_flight + 1)
    longest: Times = np.triu(trips * work / between).max(axis=1)
    return longest


def port_seconds(hops: Sequence[Hop], frozen: int) -> list[float]:
    """By stage: how long a micro-batch occupies the busiest port that carries nothing from or to an earlier one."""
    seconds, first_stage = defaultdict[Hashable, float](float), dict[Hashable, int]()
    for sender, receiver, port in directions(hops, frozen):
        hop = min(sender, receiver)
        seconds[port] += hops[hop].seconds
        first_stage.setdefault(port, hop)
    busiest = [0.0] * (len(hops) + 1)
    for port, stage in first_stage.items():
        busiest[stage] = max(busiest[stage], seconds[port])
    return busiest
