"""Tells a rank that works, however slowly, from one that stands still."""

import _thread
import gc
import os
import re
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

BUSY_LINK_BYTES = 2**20  # between two looks; the heartbeats of a thousand ranks are below it
LONGEST_TRANSFER_SECONDS = 3600  # the traffic may be another program's
_NUDGE = signal.SIGURG  # nothing else uses it
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_WAITING = re.compile(r"\.(wait|result|synchronize|item|tolist|cpu)\(|\bdist\.|\.to\(.cpu")


class ProgressMonitor:
    """Make it on the main thread, and look from another.

    Python runs a signal's handler only between two instructions of the main thread. So a pretended signal, which
    interrupts nothing, is handled while that thread computes or compiles, and not while it waits in one call.
    """

    def __init__(self) -> None:
        self.moves = 0
        self._moved = time.monotonic()
        self._link_bytes = 0
        self._unhandled: dict[int, object] = {}
        signal.signal(_NUDGE, self._unhandled.pop)  # a built-in adds no frame to the code that it interrupts

    def look(self) -> float:
        """The seconds for which the main thread has stood still."""
        link_bytes, now = _link_bytes(), time.monotonic()
        if not self._unhandled:
            self.moves, self._moved = self.moves + 1, now
        elif link_bytes - self._link_bytes > BUSY_LINK_BYTES and now - self._moved < LONGEST_TRANSFER_SECONDS:
            self.moves += 1
        self._link_bytes, self._unhandled[_NUDGE] = link_bytes, None
        _thread.interrupt_main(_NUDGE)
        return now - self._moved


def main_position() -> tuple[str, bool]:
    """The main thread's innermost line of Shardline's, and whether that waits for another rank or the GPU.

    Only for a thread that stands still: Python 3.11 can crash when it reads frames that change, or collects meanwhile.
    """
    gc.disable()
    try:
        frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    finally:
        gc.enable()
    own = [frame for frame in frames if frame.filename.startswith(_PACKAGE)] or frames
    file, number, _, source = own[-1]
    return f"{file.removeprefix(_PACKAGE)}:{number}, {source}", bool(_WAITING.search(source or ""))


def _link_bytes() -> int:
    """One transfer over a slow link may take minutes. Loopback is never slow, and carries others' traffic."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    counters = None if interface == "lo" else psutil.net_io_counters(pernic=True).get(interface)
    return counters.bytes_sent + counters.bytes_recv if counters else 0
