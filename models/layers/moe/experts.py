"""One rank's routed experts and its columns of the shared one, over tokens that it has gathered.

A token's weight for an expert multiplies the expert's narrow features, so no output is needed for its gradient.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ....parallel.device import fused
from ....parallel.expert.dispatch import Dispatch, combine
from ....parallel.expert.grouped import GroupedLinear
from ....parallel.tensor.linear import Linear
from ....parallel.tensor.sequence import TokenSplit
from ..pointwise import swiglu, swiglu_backward

KEPT_SKEW = 1.5  # a rank keeps gate and up for so many times its fair share of rows, and computes any others again
KEPT_ROWS_MULTIPLE = 8

WeightGradients = Callable[[], None]


class RoutedKept(NamedTuple):
    dispatch: Dispatch
    hidden: Tensor | None  # LoRA's
    gate_up: Tensor  # of the first rows


@dataclass(frozen=True)
class RoutedExperts:
    gate_up: GroupedLinear
    down: GroupedLinear
    own: range
    count: int  # on all ranks

    def begin(self, inputs: Tensor, choices: Tensor, weights: Tensor) -> RoutedKept:
        """The least that `backward` needs."""
        dispatch = Dispatch.of(choices, weights, self.own, self.count)
        no_rows = inputs.new_empty(0, 2 * self.down.weight.shape[1])
        return RoutedKept(dispatch, self.gate_up.adapter_hidden(inputs, dispatch), no_rows)

    def forward(self, inputs: Tensor, begun: RoutedKept, start: Tensor | None, keep: bool) -> tuple[Tensor, RoutedKept]:
        """Adds to `start`. What it keeps takes no more memory with one routing than with another."""
        dispatch, hidden, kept = begun
        gate_up = self.gate_up.forward(inputs, hidden, dispatch)
        features = weighted_swiglu(gate_up, dispatch.weights, dispatch.offsets[-1:])
        if keep:
            capacity = math.ceil(KEPT_SKEW * dispatch.usual_rows / KEPT_ROWS_MULTIPLE) * KEPT_ROWS_MULTIPLE
            kept = gate_up if len(gate_up) <= capacity else gate_up[:capacity].clone()
        del gate_up
        by_row = self.down.forward(features, self.down.adapter_hidden(features, dispatch), dispatch)
        del features
        return combine(by_row, dispatch.rows, start), RoutedKept(dispatch, hidden, kept)

    def backward(
        self, inputs: Tensor, kept: RoutedKept, output_grad: Tensor, start: Tensor | None
    ) -> tuple[Tensor, Tensor, WeightGradients]:
        """The gradient of the inputs, added to `start`, and that of the router's weights."""
        dispatch, hidden, gate_up = kept
        has_all = len(gate_up) == len(dispatch.tokens)
        gradient = gate_up if has_all else self.gate_up.forward(inputs, hidden, dispatch, first_row=len(gate_up))
        features, down_hidden_grad = self.down.backward(output_grad, dispatch)
        weights_grad = weighted_swiglu_backward(gate_up, gradient, dispatch.weights, dispatch.offsets[-1:], features)
        by_row, hidden_grad = self.gate_up.backward(gradient, dispatch)

        def weight_gradients() -> None:
            down_hidden = self.down.adapter_hidden(features, dispatch)
            self.down.add_weight_gradients(features, down_hidden, down_hidden_grad, output_grad, dispatch)
            self.gate_up.add_weight_gradients(inputs, hidden, hidden_grad, gradient, dispatch)

        return combine(by_row, dispatch.rows, start), dispatch.by_choice(weights_grad), weight_gradients


class SharedKept(NamedTuple):
    gate_up: Tensor
    hidden: Tensor | None  # LoRA's
    weights: Tensor
    weights_hidden: Tensor | None


@dataclass(frozen=True)
class SharedExpert:
    """All tokens pass through it, each with a weight that is the sigmoid of `weighing`."""

    weighing: Linear
    gate_up: Linear
    down: Linear

    def begin(self, inputs: Tensor, split: TokenSplit) -> SharedKept:
        logits, hidden = self.weighing.local_forward(inputs, None, split)
        return SharedKept(*self.gate_up.local_forward(inputs, None, split), logits[:, 0].float().sigmoid(), hidden)

    def forward(self, kept: SharedKept, split: TokenSplit) -> Tensor:
        return self.down.local_forward(weighted_swiglu(kept.gate_up, kept.weights, None), None, split)[0]

    def backward(
        self, inputs: Tensor, kept: SharedKept, output_grad: Tensor, split: TokenSplit
    ) -> tuple[Tensor, WeightGradients]:
        gradient, hidden, weights, weights_hidden = kept
        features, down_hidden_grad = self.down.local_backward(output_grad, split)
        weights_grad = weighted_swiglu_backward(gradient, gradient, weights, None, features)
        logits_grad = (weights_grad * weights * (1 - weights)).to(inputs.dtype)[:, None]
        input_grad, hidden_grad = self.gate_up.local_backward(gradient, split)
        through_weights, weights_hidden_grad = self.weighing.local_backward(logits_grad, split)

        def weight_gradients() -> None:
            down_hidden = self.down.adapter_hidden(features, split)
            self.down.add_weight_gradients(features, down_hidden, down_hidden_grad, output_grad, split)
            self.gate_up.add_weight_gradients(inputs, hidden, hidden_grad, gradient, split)
            self.weighing.add_weight_gradients(inputs, weights_hidden, weights_hidden_grad, logits_grad, split)

        return input_grad.add_(through_weights), weight_gradients


@fused("experts.weighted_swiglu")
def weighted_swiglu(gate_up: Tensor, weights: Tensor, count: Tensor | None) -> Tensor:
    """Only the first `count` rows need to be computed."""
    return swiglu(gate_up.float()).mul_(weights[:, None]).to(gate_up.dtype)


@fused("experts.weighted_swiglu")
def weighted_swiglu_backward(
    kept: Tensor, gate_up: Tensor, weights: Tensor, count: Tensor | None, output_grad: Tensor
) -> Tensor:
    """Gives the weights' gradient, and leaves its own in `gate_up`, and the output in `output_grad`.

    `kept` has the first rows of `gate_up`.
    """
    if len(kept) and kept is not gate_up:
        gate_up[: len(kept)] = kept
    unweighted = swiglu(gate_up.float())
    weights_grad = (unweighted * output_grad).sum(1)
    gate_up.copy_(swiglu_backward(gate_up, output_grad * weights[:, None]))
    output_grad.copy_(unweighted.mul_(weights[:, None]))
    return weights_grad
