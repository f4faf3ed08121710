"""Ends a torchrun that can no longer end itself.

With the c10d rendezvous it asks node 0 for news all the time. Across a dead link that call takes no signal and lasts
until TCP gives up, some 15 minutes later. The sign of it is that it does not collect its dead ranks.
"""

import os
import signal
import sys
import time
from contextlib import suppress

from .process import is_uncollected, parent_of

SECONDS_TO_COLLECT = 10


def agent_without_restarts() -> int | None:
    """In a rank, its torchrun, unless that has a restart left, for which it may as well wait for the link."""
    used, allowed = (os.environ.get(f"TORCHELASTIC_{name}") for name in ("RESTART_COUNT", "MAX_RESTARTS"))
    return os.getppid() if used is not None and used == allowed else None


def end_if_stuck(agent: int, rank_pid: int) -> None:
    """Returns at once, as the rank exits only after its watcher."""
    if os.fork():
        return
    try:
        deadline = time.monotonic() + SECONDS_TO_COLLECT
        while parent_of(rank_pid) == agent:
            if not is_uncollected(rank_pid):
                deadline = time.monotonic() + SECONDS_TO_COLLECT
            elif time.monotonic() > deadline:
                with suppress(OSError):
                    print("Killing torchrun, which still waits for node 0.", file=sys.stderr, flush=True)
                os.kill(agent, signal.SIGKILL)
                break
            time.sleep(0.05)
    finally:
        os._exit(0)
