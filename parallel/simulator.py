"""Runs a schedule on paper: prices it, and proves that it ends with each message at the receive meant for it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from .schedule import Action, Kind, Schedule


class BrokenSchedule(Exception):
    pass


@dataclass(frozen=True)
class StageTimes:
    forward: float
    input_gradient: float
    weight_gradient: float

    def of(self, kind: Kind) -> float:
        return {
            Kind.FORWARD: self.forward,
            Kind.BACKWARD: self.input_gradient + self.weight_gradient,
            Kind.INPUT_GRADIENT: self.input_gradient,
            Kind.WEIGHT_GRADIENT: self.weight_gradient,
        }[kind]


@dataclass(frozen=True)
class Simulation:
    duration: float
    busy_share: float  # the mean over stages
    most_held: list[int]  # by stage: micro-batches between their forward pass and their weight gradients


@dataclass
class _Link:
    """One direction between two stages. It has no tags, and carries one message at a time, in order."""

    transfer_time: float
    posted: deque[float]  # when each open receive was posted
    sent: deque[tuple[int, float]] = field(default_factory=deque)
    free_at: float = 0.0

    def receive(self, micro_batch: int, now: float, receives_ahead: int) -> float:
        """Takes the oldest message, and says when it is there. It moves only once its receive is posted."""
        found, sent_at = self.sent.popleft()
        if found != micro_batch:
            raise BrokenSchedule(f"the receive for micro-batch {micro_batch} would get micro-batch {found}")
        posted_at = self.posted.popleft() if receives_ahead else now
        self.free_at = max(self.free_at, sent_at, posted_at) + self.transfer_time
        arrival = max(now, self.free_at)
        self.posted.append(arrival)
        return arrival


@dataclass
class _Stage:
    actions: deque[Action]
    times: StageTimes
    clock: float = 0.0
    busy: float = 0.0
    last_done: dict[int, Kind] = field(default_factory=dict)  # of the micro-batches held
    most_held: int = 0

    def run_next(self) -> None:
        kind, micro_batch = self.actions.popleft()
        if self.last_done.pop(micro_batch, None) is not _COMES_AFTER[kind]:
            raise BrokenSchedule(f"{kind.name} of micro-batch {micro_batch} is out of order")
        if kind in (Kind.FORWARD, Kind.INPUT_GRADIENT):
            self.last_done[micro_batch] = kind
        self.most_held = max(self.most_held, len(self.last_done))
        self.clock += self.times.of(kind)
        self.busy += self.times.of(kind)


_COMES_AFTER = {
    Kind.FORWARD: None,
    Kind.BACKWARD: Kind.FORWARD,
    Kind.INPUT_GRADIENT: Kind.FORWARD,
    Kind.WEIGHT_GRADIENT: Kind.INPUT_GRADIENT,
}
_DIRECTION = {Kind.FORWARD: 1, Kind.BACKWARD: -1, Kind.INPUT_GRADIENT: -1, Kind.WEIGHT_GRADIENT: 0}


def simulate(
    schedule: Schedule, stage_times: Sequence[StageTimes], transfer_times: Sequence[float], receives_ahead: int
) -> Simulation:
    """`transfer_times[s]` is one message between stages s and s + 1. Raises `BrokenSchedule`."""
    stages = [_Stage(deque(actions), times) for actions, times in zip(schedule, stage_times, strict=True)]
    links = {
        ends: _Link(transfer_time, deque([0.0] * receives_ahead))
        for index, transfer_time in enumerate(transfer_times)
        for ends in ((index, index + 1), (index + 1, index))
    }

    def try_next_action(index: int) -> bool:
        stage = stages[index]
        if not stage.actions:
            return False
        kind, micro_batch = stage.actions[0]
        if inbound := links.get((index - _DIRECTION[kind], index)):
            if not inbound.sent:
                return False
            stage.clock = inbound.receive(micro_batch, stage.clock, receives_ahead)
        stage.run_next()
        if outbound := links.get((index, index + _DIRECTION[kind])):
            outbound.sent.append((micro_batch, stage.clock))
        return True

    while any(stage.actions for stage in stages):
        if not sum(map(try_next_action, range(len(stages)))):
            waiting = {index: stage.actions[0] for index, stage in enumerate(stages) if stage.actions}
            raise BrokenSchedule(f"deadlock: stages wait at {waiting}")
    if any(stage.last_done for stage in stages) or any(link.sent for link in links.values()):
        raise BrokenSchedule("a micro-batch is left unfinished")
    duration = max(stage.clock for stage in stages)
    busy_share = sum(stage.busy for stage in stages) / (len(stages) * duration) if duration else 0.0
    return Simulation(duration, busy_share, [stage.most_held for stage in stages])
