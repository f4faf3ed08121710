"""One optimizer step on one rank."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..checkpoints_tools.weights import KINDS, Kind
from ..corpus.regroup import regroup
from ..corpus.rows import Example
from ..models.architecture import Architecture
from ..models.costs import example_flops
from ..models.decoder import DecoderPass, Tokens
from ..models.shards import piece_holders, shard_model
from ..parallel.assembly import assemble_on_rank_zero
from ..parallel.control import Control, sum_over_world
from ..parallel.executor import Executor
from ..parallel.gradients import GradientSync
from ..parallel.mesh import Mesh
from ..parallel.optimizer import AdamSettings, ShardedAdamW
from ..parallel.shards import Piece
from ..planner.plan import Plan
from .loss_scale import LossScale
from .objective import Objective


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float  # before clipping
    loss_scale: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm) and math.isfinite(self.loss)


class Held(NamedTuple):
    kind: Kind
    piece: Piece
    value: Tensor  # a view of the engine's own


class Engine:
    """Build it, fill the weights through `optimizer`, and then alternate `compute_gradients` and `update`."""

    def __init__(
        self,
        architecture: Architecture,
        plan: Plan,
        mesh: Mesh,
        dtype: torch.dtype,
        adam: AdamSettings,
        longest_example: int,
    ) -> None:
        self._plan, self._mesh, self._longest_example = plan, mesh, longest_example
        self._cost = functools.partial(example_flops, architecture)
        shards = shard_model(architecture, plan.layers_per_stage, plan.layout.tp)
        self._shard, self._holders = shards[mesh.holder], piece_holders(shards)
        self.parameters = self._shard.parameters()
        for parameter in self.parameters:
            parameter.allocate(dtype, mesh.device)
        self.gradients = GradientSync(self.parameters, self._holders, mesh)
        self.optimizer = ShardedAdamW(self.gradients.owned, self.gradients.buckets, mesh.data, adam)
        self.loss_scale = LossScale(dynamic=dtype == torch.float16)
        self._executor = Executor(mesh, dtype)

    def compute_gradients(self, examples: Sequence[Example], objective: Objective) -> StepResult:
        """Every rank is given all of the step's examples, and finds its own among them."""
        plan, mesh, scale = self._plan, self._mesh, self.loss_scale.value
        lengths = [len(example.ids) for example in examples]
        groups = regroup(lengths, self._cost, plan.layout.dp, plan.micro_batch_tokens)[mesh.replica]
        micro_batches = [[examples[index] for index in group] for group in groups]
        loss = torch.zeros((), dtype=torch.float64, device=mesh.device)
        passes = [
            DecoderPass(
                self._shard,
                Tokens.of([example.ids for example in micro_batch], self._longest_example, mesh.device),
                mesh.tensor,
                plan.recompute_layers,
                objective.criterion(micro_batch, scale, loss),
            )
            for micro_batch in micro_batches
        ]
        self.gradients.begin_step(len(passes))
        self._executor.run(plan.schedule(len(passes))[mesh.holder.stage], passes)
        self.gradients.finish_step()
        # Each TP rank of the last stage has its replica's whole loss.
        total_loss, squared_norm = sum_over_world(torch.stack([loss / plan.layout.tp, self.gradients.squared_norm()]))
        return StepResult(total_loss, math.sqrt(squared_norm) / scale, scale)

    def update(self, result: StepResult, learning_rate: float, max_grad_norm: float) -> None:
        """A step that is not finite is skipped, on every rank. A `max_grad_norm` of 0 clips nothing."""
        if result.finite:
            excess = max(1.0, (result.grad_norm + 1e-6) / max_grad_norm) if max_grad_norm else 1.0
            self.optimizer.step(learning_rate, result.loss_scale * excess)
        self.loss_scale.update(overflow=not result.finite)

    def state(self, kinds: Sequence[Kind], each_once: bool = False) -> list[Held]:
        """This rank's rows of the masters and moments. `each_once` leaves out copies of what another rank holds."""
        slabs = set(self.gradients.first_copies if each_once else self.gradients.owned)
        return [
            Held(kind, state.slab.piece, value)
            for state in self.optimizer.states
            for kind, value in zip(KINDS, (state.master, state.mean, state.mean_square), strict=True)
            if kind in kinds and state.slab in slabs
        ]

    def rounded_weights(self) -> list[Held]:
        """In the run's precision. Over all ranks, each element once."""
        return [Held("weights", slab.piece, slab.data) for slab in self.gradients.first_copies]

    def whole_tensors(self, control: Control) -> Iterator[tuple[str, Tensor]]:
        return assemble_on_rank_zero(self.parameters, self._holders, self._mesh, control)
