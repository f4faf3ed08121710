"""Keeps what is known of the ranks, and picks the one fault that all nodes report."""

from collections.abc import Sequence
from typing import NamedTuple

from .fault import Fault, Member

SECONDS_FOR_ALL_TO_REPORT = 1.0
SECONDS_FOR_A_FIRST_CAUSE = 3.0  # an unforeseen error is often what a rank sees of another's end
POSITIONS_SHOWN = 8


class Status(NamedTuple):
    doing: str = "while starting"
    stage: int | None = None
    patience: float | None = None  # how long all ranks may stand still in this; None for any time
    moves: int = 0  # grows while it works
    position: str = ""  # in the code
    waits: bool = False  # there, for another rank or its GPU


class Judge:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._statuses = dict.fromkeys(range(len(members)), Status())
        self._moved = 0.0
        self._faults: list[Fault] = []
        self._reporters: set[int] = set()
        self._due = float("inf")

    def note(self, rank: int, status: Status, now: float) -> None:
        last, self._statuses[rank] = self._statuses[rank], status
        if (status.doing, status.moves) != (last.doing, last.moves):
            self._moved = now

    def hear(self, reporter: int, fault: Fault, now: float, certain: bool) -> None:
        """What is `certain` was seen from outside the rank, and needs no second opinion."""
        wait = 0 if certain else SECONDS_FOR_A_FIRST_CAUSE if fault.traceback else SECONDS_FOR_ALL_TO_REPORT
        self._faults.append(fault)
        self._reporters.add(reporter)
        self._due = min(self._due, now if len(self._reporters) == len(self._members) else now + wait)

    def verdict(self, now: float) -> Fault | None:
        if now < self._due:
            return None
        first = min(self._faults, key=lambda fault: bool(fault.traceback))
        assert first.rank is not None
        status = self._statuses[first.rank]
        alike = {fault.rank for fault in self._faults if fault.cause == first.cause}
        if len(alike) == len(self._members) > 1:
            return first._replace(rank=None, place=f"on all ranks, {status.doing}")
        stage = "" if status.stage is None else f", stage {status.stage}"
        return first._replace(place=f"on {self._members[first.rank]}{stage}, {status.doing}")

    def stall(self, now: float) -> Fault | None:
        """While any rank works, however slowly, the others may wait for it."""
        limits = [status.patience or float("inf") for status in self._statuses.values()]
        if now - self._moved < max(limits):
            return None
        ranks_at: dict[str, list[str]] = {}
        by_suspicion = sorted(self._statuses, key=lambda rank: self._statuses[rank].waits)
        for rank in by_suspicion:
            ranks_at.setdefault(self._statuses[rank].position, []).append(str(rank))
        positions = [f"  rank {', '.join(ranks)}: {position}" for position, ranks in ranks_at.items()]
        guess = "This rank is stuck, and the others wait for it."
        if self._statuses[by_suspicion[0]].waits:
            guess = "All ranks wait, as when a GPU hangs or a firewall drops traffic: try `shardline netcheck`."
        advice = f"No rank has moved for {max(limits):g} s. {guess} If that is normal, raise SHARDLINE_STALL_TIMEOUT."
        return Fault(by_suspicion[0], "\n".join([advice, *positions[:POSITIONS_SHOWN]]))
