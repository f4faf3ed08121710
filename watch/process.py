"""What Linux tells of a rank's process."""

import signal
from pathlib import Path

from .fault import Fault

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


def is_uncollected(pid: int) -> bool:
    return _field(pid, _STATE) == "Z" and _field(pid, _THREADS) == "1"


def parent_of(pid: int) -> int | None:
    return int(_field(pid, _PARENT) or 0) or None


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


def _field(pid: int, index: int) -> str:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[index].decode()
    except (OSError, IndexError):
        return ""
