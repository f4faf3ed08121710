"""SIGTERM, by which a scheduler announces pre-emption: the run ends its step, saves and exits."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..errors import UserError


class Stopped(UserError):
    """Raised on all ranks after the same step. The status is not 0, as the run is not finished."""

    exit_status = 128 + signal.SIGTERM


@dataclass
class StopSignal:
    came: bool = False


@contextmanager
def catching_sigterm() -> Iterator[StopSignal]:
    """A second signal changes nothing, as torchrun repeats one that the ranks have had from the scheduler."""
    stop = StopSignal()
    previous = signal.signal(signal.SIGTERM, lambda *_: setattr(stop, "came", True))
    try:
        yield stop
    finally:
        signal.signal(signal.SIGTERM, previous)
