"""Tells a rank that works, however slowly, from one that stands still."""

import linecache
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import psutil

BUSY_LINK_BYTES = 100_000  # between two looks; heartbeats are far below it
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_WAITING = re.compile(r"\.(wait|result|synchronize|item|tolist|cpu)\(|\bdist\.|\.to\(.cpu")


class Movement:
    """Python code that compiles or tokenises is somewhere else at each look, and so counts as moving."""

    def __init__(self) -> None:
        self.moves = 0
        self._places: list[tuple[str, int]] = []
        self._link_bytes = 0

    def look(self) -> None:
        # Daemons draw bars and send logs whatever the rank does. Python takes torch's own threads for daemons too.
        idle = {thread.ident for thread in threading.enumerate() if thread.daemon and "Dummy" not in thread.name}
        places = [
            (frame.f_code.co_name, frame.f_lasti)
            for thread, innermost in sys._current_frames().items()
            if thread not in idle
            for frame in _outwards(innermost)
        ]
        link_bytes = _link_bytes()
        self.moves += places != self._places or link_bytes - self._link_bytes > BUSY_LINK_BYTES
        self._places, self._link_bytes = places, link_bytes


def main_position() -> tuple[str, bool]:
    """The main thread's innermost line of Shardline's, and whether that waits for another rank or the GPU."""
    frames = _outwards(sys._current_frames().get(threading.main_thread().ident or 0))
    frame = next((frame for frame in frames if frame.f_code.co_filename.startswith(_PACKAGE)), None)
    if frame is None:
        return "", False
    file, number = frame.f_code.co_filename, frame.f_lineno or 0
    source = linecache.getline(file, number).strip()
    return f"{file.removeprefix(_PACKAGE)}:{number}, {source}", bool(_WAITING.search(source))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _link_bytes() -> int:
    """One transfer over a slow link may take minutes. Loopback is never slow, and carries others' traffic."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    counters = None if interface == "lo" else psutil.net_io_counters(pernic=True).get(interface)
    return counters.bytes_sent + counters.bytes_recv if counters else 0
