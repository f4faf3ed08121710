"""How evenly a step's tokens go to the experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LoadBalance:
    """Of one step on one rank. Its sums add up over all ranks."""

    layers: Sequence[int]  # those with experts
    tokens: int  # the whole step's
    coefficient: float
    loss_scale: float
    sums: Tensor  # the auxiliary loss, and then each expert's tokens, layer by layer

    @classmethod
    def of(
        cls, experts: Sequence[int], tokens: int, coefficient: float, loss_scale: float, device: torch.device
    ) -> "LoadBalance":
        """`experts` is their number in each layer."""
        sums = torch.zeros(1 + sum(experts), dtype=torch.float64, device=device)
        return cls([layer for layer, count in enumerate(experts) if count], tokens, coefficient, loss_scale, sums)

    def add_loads(self, layer: int, experts: range, offsets: Tensor) -> None:
        self._loads(self.sums)[self.layers.index(layer), experts.start : experts.stop].add_(offsets.diff())

    def metrics(self, sums: Sequence[float]) -> dict[str, float]:
        """From the sums of all ranks."""
        loads = self._loads(torch.tensor(sums, dtype=torch.float64))
        return {
            **({"aux_loss": sums[0]} if self.coefficient else {}),
            "expert_imbalance": float((loads.amax(1) / loads.mean(1)).mean()),
            "idle_experts": float((loads == 0).double().mean()),
        }

    def _loads(self, sums: Tensor) -> Tensor:
        return sums[1:].view(len(self.layers), -1)
