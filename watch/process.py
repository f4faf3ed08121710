"""A rank's process and its torchrun, as Linux shows them from outside."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from .fault import Fault

SECONDS_TO_COLLECT = 10
_STATE, _PARENT, _FLAGS, _THREADS, _EXIT_CODE = 0, 1, 6, 17, 49  # fields of /proc/PID/stat, counted after the name
_EXITING = 4  # a flag
_HINTS = {
    signal.SIGKILL: "Unless someone killed it, the host or its container is out of memory: see `dmesg`.",
    signal.SIGBUS: "A file that it had mapped was cut short, or /dev/shm is full.",
    signal.SIGHUP: "Its terminal was closed. Start a long run in tmux, or from a batch system.",
}
_REQUESTS = {signal.SIGINT: "Interrupted by Ctrl-C.", signal.SIGTERM: "SIGTERM came when there was nothing to save."}


def is_stopped(pid: int) -> bool:
    return _field(pid, _STATE) in ("T", "t")


def is_dying(pid: int) -> bool:
    """Its sockets close only once its memory is freed, which may take seconds."""
    return bool(int(_field(pid, _FLAGS) or 0) & _EXITING)


def death_of(pid: int, rank: int) -> Fault:
    """Linux keeps the status only until the launcher collects it."""
    status = int(_field(pid, _EXIT_CODE) or 0)
    return ending(rank, -(status & 0x7F) or status >> 8)


def ending(rank: int, status: int) -> Fault:
    """`status` is negative for a signal, and 0 if it is unknown."""
    if -status not in list(signal.Signals):
        how = f"with exit status {status}. Its output has the cause." if status else "without a word."
        return Fault(rank, f"Its process ended {how}" + f" {_HINTS[signal.SIGKILL]}" * (not status))
    number = signal.Signals(-status)
    if number in _REQUESTS:
        return Fault(rank, _REQUESTS[number], 128 + number)
    return Fault(rank, f"Its process was killed by {number.name}. {_HINTS.get(number, 'Its output may say why.')}")


def agent_without_restarts() -> int | None:
    """In a rank, its torchrun, unless that has a restart left, for which it may as well wait for the link."""
    used, allowed = (os.environ.get(f"TORCHELASTIC_{name}") for name in ("RESTART_COUNT", "MAX_RESTARTS"))
    return os.getppid() if used is not None and used == allowed else None


def end_if_stuck(agent: int, rank_pid: int) -> None:
    """Ends a torchrun that can no longer end itself. Returns at once, as the rank exits only after its watcher.

    With the c10d rendezvous it asks node 0 for news all the time. Across a dead link that call takes no signal and
    lasts until TCP gives up, some 15 minutes later. The sign of it is that it does not collect its dead ranks.
    """
    if os.fork():
        return
    try:
        deadline = time.monotonic() + SECONDS_TO_COLLECT
        while _field(rank_pid, _PARENT) == str(agent):
            if not _is_uncollected(rank_pid):
                deadline = time.monotonic() + SECONDS_TO_COLLECT
            elif time.monotonic() > deadline:
                with suppress(OSError):
                    print("Killing torchrun, which still waits for node 0.", file=sys.stderr, flush=True)
                os.kill(agent, signal.SIGKILL)
                break
            time.sleep(0.05)
    finally:
        os._exit(0)


def _is_uncollected(pid: int) -> bool:
    return _field(pid, _STATE) == "Z" and _field(pid, _THREADS) == "1"


def _field(pid: int, index: int) -> str:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[index].decode()
    except (OSError, IndexError):
        return ""
