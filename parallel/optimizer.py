"""AdamW with fp32 master weights, each DP rank keeping the state of its own rows (ZeRO-1)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from .buckets import Bucket, Slab, gather_weights
from .group import Group
from .shards import PieceReader


@dataclass(frozen=True)
class AdamSettings:
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0  # for matrices; never for biases and norms


@dataclass(frozen=True)
class SlabState:
    slab: Slab
    master: Tensor
    mean: Tensor
    mean_square: Tensor
    updates: Tensor


class ShardedAdamW:
    def __init__(
        self, owned: Sequence[Slab], buckets: Sequence[Bucket], replicas: Group, settings: AdamSettings
    ) -> None:
        self._buckets, self._replicas, self._settings = buckets, replicas, settings
        self.states = [_initial_state(slab) for slab in owned]

    def load(self, read: PieceReader) -> None:
        """Reads only the rows that this rank owns, into their masters. `publish` must follow."""
        for state in self.states:
            state.master.copy_(read(state.slab.piece))

    def step(self, learning_rate: float, gradient_divisor: float) -> None:
        """The divisor undoes the loss scale and clips, inside the update's own pass."""
        settings = self._settings
        for dimensions, weight_decay in ((2, settings.weight_decay), (1, 0.0)):
            states = [state for state in self.states if state.master.ndim == dimensions]
            if not states:
                continue
            adamw(
                [state.master for state in states],
                [state.slab.grad for state in states],
                [state.mean for state in states],
                [state.mean_square for state in states],
                [],
                [state.updates for state in states],
                fused=True,
                grad_scale=torch.full((), gradient_divisor, dtype=torch.float32, device=states[0].master.device),
                amsgrad=False,
                beta1=settings.beta1,
                beta2=settings.beta2,
                lr=learning_rate,
                weight_decay=weight_decay,
                eps=settings.epsilon,
                maximize=False,
            )
        self.publish()

    def publish(self) -> None:
        """Makes the masters the weights of every replica."""
        for state in self.states:
            if state.slab.data.dtype != torch.float32:
                state.slab.data.copy_(state.master)
        for bucket in self._buckets:
            gather_weights(bucket, self._replicas)


def _initial_state(slab: Slab) -> SlabState:
    data = slab.data
    master = data if data.dtype == torch.float32 else torch.empty_like(data, dtype=torch.float32)
    return SlabState(slab, master, torch.zeros_like(master), torch.zeros_like(master), master.new_zeros(()))
