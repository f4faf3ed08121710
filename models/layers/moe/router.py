"""The router. Each TP rank has a copy, which routes all tokens and gets the gradient from that rank's experts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ....parallel.device import add_matmul, fused
from ....parallel.tensor.linear import Linear
from ..block import Context
from . import auxiliary_loss


class Routing(NamedTuple):
    logits: Tensor  # in fp32: in 16 bits, many experts would tie
    choices: Tensor  # `[tokens, experts a token]`
    weights: Tensor


@dataclass(frozen=True)
class Router:
    linear: Linear
    count: int  # of experts a token
    normalise: bool  # the chosen ones' probabilities are divided by their sum

    def route(self, inputs: Tensor) -> Routing:
        weight = self.linear.weight.data
        logits = inputs.new_empty(len(inputs), len(weight), dtype=torch.float32)
        add_matmul(logits, inputs, weight.T, keep=False)
        return Routing(logits, *choose(logits, self.count, self.normalise))

    def backward(
        self, inputs: Tensor, routing: Routing, weights_grad: Tensor, input_grad: Tensor, context: Context
    ) -> None:
        """Adds to `input_grad`."""
        split, logits_grad = context.split, torch.empty_like(routing.logits)
        choose_backward(*routing, weights_grad, self.normalise, logits_grad)
        auxiliary_loss.add_gradient(logits_grad, routing.logits, context)
        logits_grad = logits_grad.to(inputs.dtype)  # only now: added to rounded values, a small term would vanish
        add_matmul(input_grad, logits_grad, self.linear.weight.data)
        if self.linear.keeps_inputs:
            self.linear.queue_weight_gradients(inputs, None, None, logits_grad, split)


@fused("experts.router")
def choose(logits: Tensor, count: int, normalise: bool) -> tuple[Tensor, Tensor]:
    """Each token's likeliest experts, and their weights."""
    choices = logits.topk(count).indices
    weights = logits.gather(1, choices).softmax(1) if normalise else logits.softmax(1).gather(1, choices)
    return choices.int(), weights


@fused("experts.router")
def choose_backward(
    logits: Tensor, choices: Tensor, weights: Tensor, weights_grad: Tensor, normalise: bool, logits_grad: Tensor
) -> None:
    """Fills `logits_grad`. Normalised weights are a softmax over the chosen alone."""
    nothing = torch.zeros_like(logits)
    shares = nothing.scatter(1, choices.long(), weights) if normalise else logits.softmax(1)
    mean = (weights * weights_grad).sum(1, keepdim=True)
    logits_grad.copy_(shares * (nothing.scatter(1, choices.long(), weights_grad) - mean))
