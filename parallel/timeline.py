"""Records what one rank does in a step, as spans that follow each other without a gap."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

import torch


class Activity(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    INPUT_GRADIENT = "input gradient"
    WEIGHT_GRADIENT = "weight gradient"
    UPDATE = "update"  # also taking the gradient's norm
    PIPELINE_WAIT = "pipeline wait"
    GRADIENT_SYNC = "gradient sync"
    DATA = "data"

    @property
    def is_compute(self) -> bool:
        """TP's collectives are part of it."""
        return self not in (Activity.PIPELINE_WAIT, Activity.GRADIENT_SYNC, Activity.DATA)


class Span(NamedTuple):
    kind: Activity
    micro_batch: int | None
    start: float  # seconds since this rank began the step
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class _HostClock:
    def __init__(self) -> None:
        self._times: list[float] = []

    def restart(self) -> None:
        self._times.clear()

    def tick(self) -> None:
        self._times.append(time.perf_counter())

    def read(self) -> list[float]:
        return [moment - self._times[0] for moment in self._times]


class _StreamClock:
    """The host runs ahead of a GPU, so only the compute stream can tell when something happened."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[torch.cuda.Event] = []  # every step uses them again
        self._used = 0

    def restart(self) -> None:
        self._used = 0

    def tick(self) -> None:
        if self._used == len(self._events):
            self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[self._used].record(torch.cuda.current_stream(self._device))
        self._used += 1

    def read(self) -> list[float]:
        events = self._events[: self._used]
        events[-1].synchronize()
        return [events[0].elapsed_time(event) / 1000 for event in events]


class Timeline:
    """Holds the latest step. Only the thread that runs the step may use it."""

    def __init__(self, device: torch.device) -> None:
        self._clock = _StreamClock(device) if device.type == "cuda" else _HostClock()
        self._labels: list[tuple[Activity, int | None]] = []
        self._recording = False

    def begin_step(self) -> None:
        """A step begins with its data. One that has got no further than that simply goes on."""
        if not (self._recording and self._labels == [(Activity.DATA, None)]):
            self._clock.restart()
            self._labels, self._recording = [], True
            self.switch_to(Activity.DATA)

    def switch_to(self, kind: Activity, micro_batch: int | None = None) -> None:
        """Between steps, as in evaluation, it does nothing."""
        if self._recording and self._labels[-1:] != [(kind, micro_batch)]:
            self._labels.append((kind, micro_batch))
            self._clock.tick()

    @contextmanager
    def interrupted_by(self, kind: Activity) -> Iterator[None]:
        before = self._labels[-1:]
        self.switch_to(kind)
        yield
        for label in before:
            self.switch_to(*label)

    def end_step(self) -> None:
        if self._recording:
            self._recording = False
            self._clock.tick()

    def take(self) -> list[Span]:
        """The latest step's spans, once. It ends the step if need be, and waits for the device to finish it."""
        self.end_step()
        labels, self._labels = self._labels, []
        if not labels:
            return []
        return [Span(*label, *ends) for label, ends in zip(labels, pairwise(self._clock.read()), strict=True)]
