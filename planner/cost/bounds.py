"""Times that no plan can beat, whatever its split, recomputation and schedule."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from ...models.decoder import Recomputed
from ...parallel.pipeline.simulator import Hop, StageTimes
from ..spec.cluster import Cluster
from ..spec.workload import Workload
from . import timing
from .candidate import Candidate, Stage
from .pipeline import BELOW_ROUNDING, port_seconds
from .traffic import GRADIENT_BYTES


def least_matmul_seconds(workload: Workload, cluster: Cluster) -> float:
    """Of any layout: the layers' useful work, at the devices' full speed."""
    flops = sum(workload.flops.per_token * row.length for row in workload.step)
    return flops / sum(device.flops for device in cluster.devices) / (timing.FP8_SPEED if workload.tuning.fp8 else 1)


def least_busy_seconds(candidate: Candidate) -> float:
    """Of the busiest stage or link. It counts no bubbles, and so also holds for smaller passes."""
    fullest, sending = sum(_cheapest(candidate, _most_layers(candidate))), _port_seconds(candidate, _hops(candidate))
    passes = candidate.typical.passes * max(_side_by_side(candidate), fullest, *sending)
    return _with_replicas(candidate, passes)


def least_step_seconds(candidate: Candidate) -> float:
    pipelined = _pipelined(candidate) if candidate.layout.pp > 1 else 0
    return _with_replicas(candidate, max(candidate.typical.passes * _side_by_side(candidate), pipelined))


def is_no_slower(candidate: Candidate, other: Candidate) -> bool:
    """In its passes, on any stage of their common layout."""
    layers, sites = range(candidate.workload.architecture.layers), set(candidate.sites.first_alike)
    return all(sum(_times(candidate, number, layers)) <= sum(_times(other, number, layers)) for number in sites)


def _with_replicas(candidate: Candidate, passes: float) -> float:
    """One pass hides the gather as it goes forward, and one the reduction as it goes backward."""
    step, model = candidate.typical, candidate.model
    exchanged = GRADIENT_BYTES + candidate.workload.value_bytes * model.trains_throughout
    fullest = min(model.costs(run).size.trained for run in model.runs_of(_most_layers(candidate)))
    sent = candidate.routes.fewest_copies_sent * max(fullest, model.embedding.trained, model.head.trained) * exchanged
    seconds = max(sent / candidate.cluster.between.collectives.rate, timing.least_replica_seconds(candidate, exchanged))
    hidden = passes * (1 - float(step.lightest[-2]) / step.passes)
    return (passes + max(0, seconds - hidden)) * BELOW_ROUNDING


def _side_by_side(candidate: Candidate) -> float:
    """For the mean pass, if each stage took the share that suits its speed."""
    sites, layers = Counter(candidate.sites.first_alike), range(candidate.workload.architecture.layers)
    return 1 / sum(sites[number] / sum(_times(candidate, number, layers, candidate.layout.pp == 1)) for number in sites)


def _pipelined(candidate: Candidate) -> float:
    """A stage or a link also waits for the first pass to come down to it, and the step for the last to go back up."""
    step, pp, layers = candidate.typical, candidate.layout.pp, candidate.workload.architecture.layers
    count, first, last = step.passes, step.loads[0][0], step.loads[-1][0]
    hops, head = _hops(candidate), count * sum(_times(candidate, pp - 1, range(0), True))
    returns = not candidate.model.has_frozen_layers  # or no gradient need come back
    down = [hop.seconds * first.size + hop.latency for hop in hops]
    both_ways = [hop.seconds * (first.size + last.size * returns) + hop.latency * (1 + returns) for hop in hops]

    def ways(times: StageTimes) -> Iterator[tuple[float, float, list[float]]]:
        """Work, waiting and links. Weight gradients may be computed while the last gradient travels back."""
        forward, inputs, weights = times
        yield count * (forward + inputs + weights), forward * first.work, down
        yield count * (forward + inputs), forward * first.work + inputs * last.work * returns, both_ways

    ports = zip(_port_seconds(candidate, hops), accumulate(down, initial=0), strict=True)
    sending = max(count * seconds + before for seconds, before in ports)
    cut_anywhere = max(
        _staggered(work, head, waiting, links) for work, waiting, links in ways(_cheapest(candidate, layers))
    )
    # Unless a stage has even more layers, so many have the most, and the last of them waits for the others.
    most = _most_layers(candidate)
    full = layers - (most - 1) * pp
    even = max(
        work + head * (full == pp) + (full - 1) * (waiting + min(links))
        for work, waiting, links in ways(_cheapest(candidate, most))
    )
    return max(sending, cut_anywhere, min(even, count * sum(_cheapest(candidate, most + 1))))


def _most_layers(candidate: Candidate) -> int:
    """Some stage has at least so many."""
    return -(-candidate.workload.architecture.layers // candidate.layout.pp)


def _cheapest(candidate: Candidate, layers: int) -> StageTimes:
    """The least that so many layers in a row take, on any stage."""
    sites, runs = set(candidate.sites.first_alike), candidate.model.runs_of(layers)
    return StageTimes(
        *map(min, zip(*(_times(candidate, number, run) for number in sites for run in runs), strict=True))
    )


def _times(candidate: Candidate, number: int, layers: range, is_last: bool = False) -> StageTimes:
    return timing.stage_times(candidate, Stage(number, layers, is_last), Recomputed(), deferring=False)


def _hops(candidate: Candidate) -> list[Hop]:
    """Messages are smallest after the last layer."""
    whole = Stage(0, range(candidate.workload.architecture.layers), False)
    return timing.hops(candidate, [whole] * candidate.layout.pp)


def _port_seconds(candidate: Candidate, hops: Sequence[Hop]) -> list[float]:
    return port_seconds(hops, candidate.layout.pp * candidate.model.has_frozen_layers)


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
