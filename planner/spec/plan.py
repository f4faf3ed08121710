"""What a job fixes of its plan, and the plan."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from ...models.decoder import Recomputed
from ...parallel.mesh import Layout
from ...parallel.pipeline.schedule import Schedule, build_schedule
from .choices import Choices

_FIXED_BY_DEFAULT = {"offload_optimizer": False}  # the planner may choose these only if the job says `auto`


@dataclass(frozen=True)
class PlanConstraints:
    """What a job fixes. The planner chooses the rest."""

    tp: int | None = None
    pp: int | None = None
    layers_per_stage: tuple[int, ...] | None = None
    recompute_layers: int | None = None
    pipeline_warmup: int | None = None
    offload_layers: int | None = None
    rank_order: tuple[int, ...] | None = None
    cp: int | None = None
    choices: Mapping[str, Any] = field(default_factory=lambda: _FIXED_BY_DEFAULT)

    def choosing(self, **choices: Any) -> "PlanConstraints":
        """None leaves one to the planner."""
        fixed = {name: value for name, value in {**self.choices, **choices}.items() if value is not None}
        return replace(self, choices=fixed)

    @property
    def withdrawn(self) -> "PlanConstraints":
        """All left to the planner that it is permitted."""
        return PlanConstraints(choices=dict(self.choices.items() & _FIXED_BY_DEFAULT.items()))


@dataclass(frozen=True)
class Plan(Choices):
    """Everything that decides how fast a job runs, and nothing that decides its result."""

    layout: Layout
    node_of_rank: tuple[int, ...]  # that it was made for
    layers_per_stage: tuple[int, ...]
    recompute_by_stage: tuple[int, ...]  # the first so many layers that have a backward pass
    warmup_by_link: tuple[int, ...]
    lag_by_stage: tuple[int, ...]  # of its weight gradients, in micro-batches
    cheap_recompute_by_stage: tuple[int, ...]  # the layers after those, which recompute only their norms and gate
    large_head_chunks: bool = False
    offload_by_stage: tuple[int, ...] = ()  # of the layers that run again, those whose inputs go to host memory

    @property
    def recomputed(self) -> list[Recomputed]:
        """By stage."""
        offloaded = self.offload_by_stage or (0,) * self.layout.pp
        return list(map(Recomputed, self.recompute_by_stage, self.cheap_recompute_by_stage, offloaded))

    @property
    def offloads(self) -> bool:
        return self.offload_optimizer or any(self.offload_by_stage)

    def schedule(self, segments: Sequence[int], frozen_stages: int = 0) -> Schedule:
        """For micro-batches of so many segments each."""
        return build_schedule(segments, self.warmup_by_link, self.lag_by_stage, frozen_stages)

    def to_json(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "recompute_layers": max(self.recompute_by_stage),
            "offload_layers": max(self.offload_by_stage, default=0),
            "pipeline_warmup": max(self.warmup_by_link, default=0),
            "defer_weight_gradients": any(self.lag_by_stage),
        }

    @classmethod
    def from_json(cls, values: object) -> "Plan":
        """Raises `ValueError`."""
        plan = TypeAdapter(cls).validate_python(values)
        layout = plan.layout
        by_stage = [plan.layers_per_stage, (*plan.warmup_by_link, 0), plan.lag_by_stage]
        by_stage += [plan.recompute_by_stage, plan.cheap_recompute_by_stage, *filter(None, [plan.offload_by_stage])]
        if (
            min(layout.tp, layout.cp, layout.pp, layout.dp, plan.micro_batch_tokens) < 1
            or min(plan.choices.values()) < 0
            or len(layout.rank_order) != layout.tp * layout.pp * layout.replicas
            or sorted(layout.rank_order) != list(range(len(plan.node_of_rank)))
            or any(len(numbers) != layout.pp or min(numbers) < 0 for numbers in by_stage)
        ):
            raise ValueError("its parts do not belong together")
        return plan
