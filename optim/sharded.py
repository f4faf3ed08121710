"""AdamW with fp32 master weights, each DP rank keeping the state of its own rows (ZeRO-1)."""

from collections.abc import Sequence

import torch

from ..parallel.comm.group import Group
from ..parallel.data.buckets import Bucket, Slab, gather_weights
from ..parallel.timeline import Activity, Timeline
from .adamw import AdamSettings, SlabState, Update, by_decay, round_masters, updater
from .offloaded import HostUpdate


class ShardedAdamW:
    def __init__(
        self,
        owned: Sequence[Slab],
        buckets: Sequence[Bucket],
        replicas: Group,
        settings: AdamSettings,
        timeline: Timeline,
        offloaded: bool,
    ) -> None:
        """If `offloaded`, the state is in host memory, and the CPU updates it."""
        self._timeline = timeline
        self._buckets, self._replicas = buckets, replicas
        self.states = [_initial_state(slab, offloaded) for slab in owned]
        self.updates = 0
        self._on_host = HostUpdate(self.states, settings) if offloaded and owned else None
        self._updaters: list[Update] = (
            [self._on_host] if self._on_host else [updater(*group) for group in by_decay(self.states, settings)]
        )

    def publish_masters(self) -> None:
        """Makes the weights of all replicas from masters that were just loaded."""
        if self._on_host:
            self._on_host.publish_masters()
        else:
            round_masters([state.operands for state in self.states])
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


def _initial_state(slab: Slab, offloaded: bool) -> SlabState:
    master = slab.data
    if offloaded or master.dtype != torch.float32:
        master = torch.empty_like(master, dtype=torch.float32, device="cpu" if offloaded else master.device)
    return SlabState(slab, master, torch.zeros_like(master), torch.zeros_like(master))
