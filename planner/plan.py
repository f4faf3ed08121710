"""What the planner is given, and what it decides."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ..models.tuning import FULL, Tuning
from ..parallel.mesh import Layout
from ..parallel.schedule import Schedule, build_schedule


@dataclass(frozen=True)
class Cluster:
    node_of_rank: tuple[int, ...]  # as the launcher says; host names are not consulted
    gpu_bytes: int | None = None  # the memory of the smallest GPU; None on the CPU
    why_eager: str | None = None  # why the GPUs cannot fuse operations, if they cannot

    @property
    def node_sizes(self) -> list[int]:
        return list(Counter(self.node_of_rank).values())


@dataclass(frozen=True)
class Workload:
    examples_per_step: int
    longest_example: int  # a preference pair counts as one
    value_bytes: int  # of the compute dtype
    tuning: Tuning = FULL
    mean_example: int | None = None  # None until the data is read


@dataclass(frozen=True)
class Wishes:
    """The parts of a plan that the job fixes."""

    tp: int | None = None
    pp: int | None = None
    layers_per_stage: tuple[int, ...] | None = None
    micro_batch_tokens: int | None = None
    recompute_layers: int | None = None
    pipeline_warmup: int | None = None


@dataclass(frozen=True)
class Plan:
    """Everything that decides how fast a job runs, and nothing that decides its result."""

    layout: Layout
    layers_per_stage: tuple[int, ...]
    micro_batch_tokens: int
    recompute_layers: int  # the first so many of each stage
    pipeline_warmup: int
    defer_weight_gradients: bool

    def schedule(self, micro_batches: int) -> Schedule:
        return build_schedule(self.layout.pp, micro_batches, self.pipeline_warmup, self.defer_weight_gradients)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Plan":
        layout = Layout(**{**values["layout"], "rank_order": tuple(values["layout"]["rank_order"])})
        return cls(**{**values, "layout": layout, "layers_per_stage": tuple(values["layers_per_stage"])})
