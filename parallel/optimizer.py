"""AdamW with fp32 master weights, each DP rank keeping the state of its own rows (ZeRO-1)."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from .adamw import AdamSettings, SlabState, round_masters, updater
from .buckets import Bucket, Slab, gather_weights
from .group import Group
from .timeline import Activity, Timeline


class ShardedAdamW:
    def __init__(
        self,
        owned: Sequence[Slab],
        buckets: Sequence[Bucket],
        replicas: Group,
        settings: AdamSettings,
        timeline: Timeline,
    ) -> None:
        self._timeline = timeline
        self._buckets, self._replicas = buckets, replicas
        self.states = [_initial_state(slab) for slab in owned]
        self.updates = 0
        matrices, vectors = ([state for state in self.states if state.master.ndim == ndim] for ndim in (2, 1))
        groups = ((matrices, settings), (vectors, replace(settings, weight_decay=0.0)))
        self._updaters = [updater(*group) for group in groups if group[0]]

    def publish_masters(self) -> None:
        """Makes the weights of all replicas from masters that were just loaded."""
        round_masters(self.states)
        self._share_weights()

    def step(self, learning_rate: float, gradient_divisor: float) -> None:
        """The divisor undoes the loss scale and clips, inside the update's own pass."""
        self.updates += 1
        for update in self._updaters:
            update(self.updates, learning_rate, gradient_divisor)
        self._share_weights()

    def _share_weights(self) -> None:
        for bucket in self._buckets:
            self._timeline.switch_to(Activity.GRADIENT_SYNC)
            gather_weights(bucket, self._replicas)


def _initial_state(slab: Slab) -> SlabState:
    data = slab.data
    master = data if data.dtype == torch.float32 else torch.empty_like(data, dtype=torch.float32)
    return SlabState(slab, master, torch.zeros_like(master), torch.zeros_like(master))
