"""Runs a schedule on paper: prices it, and proves that it ends with each message at the receive meant for it."""

import heapq
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .schedule import Action, Pass, Schedule


class BrokenSchedule(Exception):
    pass


class StageTimes(NamedTuple):
    forward: float
    input_gradient: float
    weight_gradient: float


class Hop(NamedTuple):
    """Between two neighbouring stages."""

    seconds: float  # for which a message occupies it
    latency: float = 0.0
    nodes: tuple[int, int] | None = None  # at its ends, if they differ: all that leaves one node takes turns


class Load(NamedTuple):
    """A micro-batch or a segment, in proportion to the one that the times are for."""

    work: float = 1.0
    size: float = 1.0
    continues: bool = False  # it is the next segment of the one before


@dataclass(frozen=True)
class Simulation:
    ends: list[float]  # by stage
    busy_share: float  # the mean over stages
    most_held: list[int]  # by stage: micro-batches between their forward pass and their weight gradients

    @property
    def duration(self) -> float:
        return max(self.ends)


def _later(one: float, other: float) -> float:
    """Quicker than `max`, and called for every message."""
    return one if one > other else other


@dataclass
class _Port:
    free_at: float = 0.0


@dataclass
class _Channel:
    """One direction of a hop. It has no tags, and carries one message at a time, in order."""

    hop: Hop
    port: _Port
    receiver: int
    posted: deque[float]  # when each open receive was posted
    sent: deque[tuple[int, float, float]] = field(default_factory=deque)
    free_at: float = 0.0

    def send(self, micro_batch: int, now: float, size: float) -> None:
        seconds = self.hop.seconds * size
        self.port.free_at = left_at = _later(self.port.free_at, now) + seconds
        self.sent.append((micro_batch, seconds, left_at))

    def receive(self, micro_batch: int, now: float, receives_ahead: int) -> float:
        """Takes the oldest message, and says when it is there. It moves only once its receive is posted."""
        found, seconds, left_at = self.sent.popleft()
        if found != micro_batch:
            raise BrokenSchedule(f"the receive for micro-batch {micro_batch} would get micro-batch {found}")
        posted_at = self.posted.popleft() if receives_ahead else now
        self.free_at = _later(left_at, _later(self.free_at, posted_at) + seconds)
        arrival = _later(now, self.free_at + self.hop.latency)
        self.posted.append(arrival)
        return arrival


_Send = tuple[_Channel, int, float]  # a micro-batch, and its size


class _Step(NamedTuple):
    """What one kind of action is on one stage."""

    seconds: float
    comes_after: Pass | None
    holds_on: bool
    inbound: _Channel | None
    outbound: _Channel | None


@dataclass
class _Stage:
    steps: dict[Pass, _Step]
    clock: float
    busy: float = 0.0
    last_done: dict[int, Pass] = field(default_factory=dict)  # of the micro-batches held
    most_held: int = 0
    waits_at: Action | None = None

    def run(self, actions: Sequence[Action], loads: Sequence[Load], receives_ahead: int) -> Iterator[_Send | None]:
        """Pauses at each result that it sends, and with None while its input has not been sent."""
        steps, last_done = self.steps, self.last_done
        of_weights, if_open = Pass.WEIGHT_GRADIENT, Pass.FORWARD if steps[Pass.FORWARD].holds_on else None
        for action in actions:
            kind, micro_batch = action
            seconds, comes_after, holds_on, inbound, outbound = steps[kind]
            if inbound:
                while not inbound.sent:
                    self.waits_at = action
                    yield None
                self.clock = inbound.receive(micro_batch, self.clock, receives_ahead)
            work, size, continues = loads[micro_batch]
            # A segment's passes lie between the forward and the backward pass of the one before it.
            too_early = continues and kind is not of_weights and last_done.get(micro_batch - 1) is not if_open
            if last_done.pop(micro_batch, None) is not comes_after or too_early:
                raise BrokenSchedule(f"{kind.name} of micro-batch {micro_batch} is out of order")
            if holds_on:
                last_done[micro_batch] = kind
                self.most_held = max(self.most_held, len(last_done))
            self.clock += seconds * work
            self.busy += seconds * work
            if outbound:
                yield outbound, micro_batch, size


def simulate(
    schedule: Schedule,
    stage_times: Sequence[StageTimes],
    hops: Sequence[Hop],
    receives_ahead: int,
    loads: Sequence[Load] | None = None,
    frozen_stages: int = 0,
    starts: Sequence[float] | None = None,
) -> Simulation:
    """`hops[s]` follows stage s, which does nothing before `starts[s]`. No gradient goes to the first `frozen_stages`.

    Raises `BrokenSchedule`.
    """
    loads = loads or [Load()] * len(schedule[0])
    starts = starts or [0.0] * len(schedule)
    channels = _channels(hops, receives_ahead, frozen_stages)
    stages = [
        _Stage(_steps(index, times, channels, index < frozen_stages), starts[index])
        for index, times in enumerate(stage_times)
    ]
    runs = [stage.run(actions, loads, receives_ahead) for stage, actions in zip(stages, schedule, strict=True)]
    sends: list[tuple[float, int, _Send]] = []

    def resume(index: int) -> None:
        stages[index].waits_at = None
        if send := next(runs[index], None):
            heapq.heappush(sends, (stages[index].clock, index, send))

    for index in range(len(stages)):
        resume(index)
    while sends:  # in the order of their times, so that a node's messages queue as they would
        now, index, (outbound, micro_batch, size) = heapq.heappop(sends)
        outbound.send(micro_batch, now, size)
        if stages[outbound.receiver].waits_at:
            resume(outbound.receiver)
        resume(index)
    if waiting := {index: stage.waits_at for index, stage in enumerate(stages) if stage.waits_at}:
        raise BrokenSchedule(f"deadlock: stages wait at {waiting}")
    if any(stage.last_done for stage in stages) or any(channel.sent for channel in channels.values()):
        raise BrokenSchedule("a micro-batch is left unfinished")
    ends = [stage.clock for stage in stages]
    busy_share = sum(stage.busy for stage in stages) / (len(stages) * max(ends)) if max(ends) else 0.0
    return Simulation(ends, busy_share, [stage.most_held for stage in stages])


def directions(hops: Sequence[Hop], frozen_stages: int) -> Iterator[tuple[int, int, Hashable]]:
    """Each way that messages go: the sender, the receiver, and the port at which they take turns."""
    for stage, hop in enumerate(hops):
        for end in (0, 1) if stage >= frozen_stages else (0,):
            sender, receiver = stage + end, stage + 1 - end
            yield sender, receiver, hop.nodes[end] if hop.nodes else (sender, receiver)


def _channels(hops: Sequence[Hop], receives_ahead: int, frozen_stages: int) -> dict[tuple[int, int], _Channel]:
    ports: defaultdict[Hashable, _Port] = defaultdict(_Port)
    return {
        (sender, receiver): _Channel(hops[min(sender, receiver)], ports[port], receiver, deque([0.0] * receives_ahead))
        for sender, receiver, port in directions(hops, frozen_stages)
    }


def _steps(stage: int, times: StageTimes, channels: dict[tuple[int, int], _Channel], frozen: bool) -> dict[Pass, _Step]:
    downstream = channels.get((stage - 1, stage)), channels.get((stage, stage + 1))
    upstream = channels.get((stage + 1, stage)), channels.get((stage, stage - 1))
    return {
        Pass.FORWARD: _Step(times.forward, None, not frozen, *downstream),
        Pass.BACKWARD: _Step(times.input_gradient + times.weight_gradient, Pass.FORWARD, False, *upstream),
        Pass.INPUT_GRADIENT: _Step(times.input_gradient, Pass.FORWARD, True, *upstream),
        Pass.WEIGHT_GRADIENT: _Step(times.weight_gradient, Pass.INPUT_GRADIENT, False, None, None),
    }
