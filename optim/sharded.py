"""An optimizer with fp32 master weights, each DP rank keeping the state of its own rows (ZeRO-1)."""

import torch

from ..parallel.data.buckets import Slab
from ..parallel.data.gradients import GradientSync
from .offloaded import HostUpdate
from .optimizer import Operands, Optimizer, Update, by_dimensions, round_masters


class ShardedOptimizer:
    def __init__(self, optimizer: Optimizer, gradients: GradientSync, offloaded: bool) -> None:
        """If `offloaded`, the state is in host memory, and the CPU updates it."""
        self._gradients, owned = gradients, gradients.owned
        self.updates = 0
        self.operands = {slab: _initial_operands(slab, optimizer, offloaded) for slab in owned}
        operands = list(self.operands.values())
        self._on_host = HostUpdate(operands, optimizer) if offloaded and owned else None
        self._updaters: list[Update] = (
            [self._on_host]
            if self._on_host
            else [optimizer.updater(*group, False) for group in by_dimensions(operands)]
        )

    def publish_masters(self) -> None:
        """Makes the weights of all replicas from masters that were just loaded."""
        if self._on_host:
            self._on_host.publish_masters()
        else:
            round_masters(list(self.operands.values()))
        self._gradients.gather_weights()

    def step(self, learning_rate: float, gradient_divisor: float) -> None:
        """The divisor undoes the loss scale and clips, inside the update's own pass."""
        self.updates += 1
        for update in self._updaters:
            update(self.updates, learning_rate, gradient_divisor)
        self._gradients.gather_weights()


def _initial_operands(slab: Slab, optimizer: Optimizer, offloaded: bool) -> Operands:
    master = slab.data
    if offloaded or master.dtype != torch.float32:
        master = torch.empty_like(master, dtype=torch.float32, device="cpu" if offloaded else master.device)
    return Operands(master, slab.grad, tuple(torch.zeros_like(master) for _ in optimizer.state), slab.data)
