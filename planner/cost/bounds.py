"""A time that none of a candidate's plans can beat, whatever their split, recomputation and schedule."""

from collections import Counter
from collections.abc import Sequence

from ...models.decoder import Recomputed
from ...parallel.pipeline.simulator import StageTimes
from . import timing
from .candidate import Candidate, Stage
from .pipeline import port_seconds
from .traffic import GRADIENT_BYTES


def least_step_seconds(candidate: Candidate) -> float:
    step, passes = candidate.typical, _least_pass_seconds(candidate)
    exchanged = GRADIENT_BYTES + candidate.workload.value_bytes * candidate.model.trains_throughout
    # One micro-batch hides the gather behind its forward pass, and the reduction behind its backward pass.
    hidden = passes * (1 - float(step.lightest[-2]) / step.passes)
    return passes + max(0, timing.least_replica_seconds(candidate, exchanged) - hidden)


def _least_pass_seconds(candidate: Candidate) -> float:
    """As if layers could be cut anywhere. Each kind of site is priced once, with all of them."""
    step, pp, layers = candidate.typical, candidate.layout.pp, candidate.workload.architecture.layers
    count, first, light = step.passes, step.first, float(step.lightest[1])

    def times(number: int, layers: range, is_last: bool) -> StageTimes:
        return timing.stage_times(candidate, Stage(number, layers, is_last), Recomputed(), deferring=False)

    if pp == 1:
        return count * sum(times(0, range(layers), True))
    sites = Counter(candidate.sites.first_alike)
    alone = {number: times(number, range(layers), False) for number in sites}
    side_by_side = count / sum(sites[number] / sum(each) for number, each in alone.items())
    forward, inputs, weights = map(min, zip(*alone.values(), strict=True))
    head = sum(times(pp - 1, range(0), True))
    # Messages are smallest after the last layer, and no gradient need come back to frozen ones.
    hops = timing.hops(candidate, [Stage(0, range(layers), False)] * pp)
    frozen = candidate.model.has_frozen_layers
    down = [hop.seconds * step.loads[0][0].size + hop.latency for hop in hops]
    both_ways = [
        there + (hop.seconds * light * step.least_size + hop.latency) * (not frozen)
        for there, hop in zip(down, hops, strict=True)
    ]
    return max(
        side_by_side,
        count * max(port_seconds(hops, pp * frozen)),
        # Weight gradients may be computed while the last gradient travels back, so only one of the two counts.
        _staggered(count * (forward + inputs + weights), count * head, forward * first, down),
        _staggered(count * (forward + inputs), count * head, forward * first + inputs * light, both_ways),
    )


def _staggered(work: float, head: float, waiting: float, links: Sequence[float]) -> float:
    """The least time in which equal stages share `work`, and the last also does `head`.

    Each has less time than the one before: by their link, and by that one's share of `waiting`.
    """
    kept = max(0, 1 - waiting / work)
    share, lost = 1.0, 0.0  # a stage can work for this share of the time, less these seconds
    shares, total = share, work + head
    for link in links:
        share, lost = share * kept, lost * kept + link
        shares, total = shares + share, total + lost
    return total / shares
