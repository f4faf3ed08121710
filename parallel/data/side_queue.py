"""Runs DP's transfers beside the compute: on a stream of their own on a GPU, and in a thread on the CPU."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch


class Ticket:
    """For one piece of work in a `SideQueue`."""

    def __init__(self, end: "Future[None] | torch.cuda.Event") -> None:
        self._end = end

    def wait(self) -> None:
        """On a GPU only the compute stream waits, and the host goes on."""
        if isinstance(self._end, Future):
            self._end.result()
        else:
            self._end.wait()


class SideQueue:
    """Its work runs in order, each piece after the compute that the device has been given so far."""

    def __init__(self, device: torch.device) -> None:
        # With priority, or the copies between two collectives would queue behind the matmuls and leave the link idle.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1)

    def start(self, work: Callable[[], None]) -> Ticket:
        if self._stream is None:
            return Ticket(self._thread.submit(work))
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        return Ticket(self._stream.record_event())

    def drain(self) -> None:
        """The host waits for all of it."""
        if self._stream is None:
            self._thread.submit(lambda: None).result()
        else:
            self._stream.synchronize()
