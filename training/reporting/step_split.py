"""Where a step's time went, over all ranks, and what it sent between nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...parallel.timeline import Activity, Span
from ...planner import units

# Each part's name in the log, and in the status line.
PARTS = {
    "compute_seconds": "compute",
    "pipeline_wait_seconds": "wait",
    "gradient_sync_seconds": "sync",
    "data_seconds": "data",
}
_NOT_COMPUTE = {
    Activity.PIPELINE_WAIT: "pipeline_wait_seconds",
    Activity.GRADIENT_SYNC: "gradient_sync_seconds",
    Activity.DATA: "data_seconds",
}


@dataclass
class StepSplit:
    """Sums over some steps. No checkpoint keeps them."""

    steps: int = 0
    rank_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))  # over all ranks
    sent_bytes: int = 0  # by each step's busiest node

    @classmethod
    def of_sums(cls, sums: Sequence[float]) -> "StepSplit":
        """Of all ranks' `terms`."""
        return cls(1, dict(zip(PARTS, sums, strict=False)), round(max(sums[len(PARTS) :])))

    @staticmethod
    def terms(spans: Sequence[Span], sent_bytes: int, node: int, nodes: Sequence[int]) -> list[float]:
        """One rank's metrics of one step."""
        seconds = dict.fromkeys(PARTS, 0.0)
        for span in spans:
            seconds[_NOT_COMPUTE.get(span.kind, "compute_seconds")] += span.seconds
        by_node = [sent_bytes * (other == node) for other in sorted(set(nodes))]
        return [*seconds.values(), *by_node]

    def add(self, other: "StepSplit") -> None:
        self.steps += other.steps
        self.sent_bytes += other.sent_bytes
        for name, seconds in other.rank_seconds.items():
            self.rank_seconds[name] += seconds

    def metrics(self, step_seconds: float) -> dict[str, float]:
        """Of the mean step. Its parts add up to `step_seconds`."""
        parts = {name: share * step_seconds for name, share in self._shares().items()}
        return parts | {"sent_bytes": round(self.sent_bytes / self.steps)}

    def __str__(self) -> str:
        """Without what the layout does not have."""
        parts = " ".join(f"{PARTS[name]} {share:.0%}" for name, share in self._shares().items() if share)
        return parts + (f"  sent {units.size(self.sent_bytes // self.steps)}" if self.sent_bytes else "")

    def _shares(self) -> dict[str, float]:
        total = sum(self.rank_seconds.values())
        return {name: seconds / total for name, seconds in self.rank_seconds.items()}
