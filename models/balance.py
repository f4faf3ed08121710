"""How evenly a step's tokens go to the experts, and the auxiliary loss that evens them out.

That loss is `experts * sum(share of tokens * mean probability)`, for each example and layer by itself. It is then
averaged over layers and, by their lengths, over the step's examples. So no layout or regrouping changes it.
"""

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

    def add_loss(self, logits: Tensor, choices: Tensor, offsets: Tensor, copies: int) -> None:
        """`offsets` are the examples'. So many `copies` of the router each add their part."""
        if self.coefficient:
            terms = logits.softmax(1).mul_(self._slopes(choices, logits.shape[1], offsets))
            self.sums[0].add_(terms.sum(dtype=torch.float64), alpha=1 / copies)

    def add_gradient(self, logits_grad: Tensor, logits: Tensor, choices: Tensor, offsets: Tensor, copies: int) -> None:
        if self.coefficient:
            probabilities, slopes = logits.softmax(1), self._slopes(choices, logits.shape[1], offsets)
            slopes -= (slopes * probabilities).sum(1, keepdim=True)
            logits_grad.add_(slopes.mul_(probabilities), alpha=self.coefficient * self.loss_scale / copies)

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

    def _slopes(self, choices: Tensor, experts: int, offsets: Tensor) -> Tensor:
        """The loss is linear in each token's probabilities, with these factors."""
        lengths = offsets.diff()
        examples = torch.repeat_interleave(lengths, output_size=len(choices))
        counts = lengths.new_zeros(len(lengths), experts)
        places = (examples[:, None] * experts + choices).flatten()
        counts.view(-1).index_add_(0, places, torch.ones_like(places, dtype=counts.dtype))
        return (counts / lengths[:, None] * (experts / (self.tokens * len(self.layers))))[examples]
