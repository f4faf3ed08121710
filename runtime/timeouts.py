"""How long a job waits. These are variables and not job keys, as they apply before the job is read."""

from typing import NamedTuple

from .launch_environment import number

LONGEST = 10**9


class Timeouts(NamedTuple):
    """In seconds."""

    start: int = 300  # for all nodes, and then all ranks, to come
    heartbeat: int = 60  # for a silent node or a stopped process
    stall: int = 600  # for any rank to move within a step


def read_timeouts() -> Timeouts:
    given = {name: number(f"SHARDLINE_{name.upper()}_TIMEOUT", 3) for name in Timeouts._fields}
    return Timeouts(**{name: min(seconds, LONGEST) for name, seconds in given.items() if seconds})
