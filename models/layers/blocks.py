"""A layer's two blocks, attention and the MLP. Each is a norm, a linear layer, an inner operation and another layer.

Their backward passes are written out. That launches less than autograd would, and can choose what to keep.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ...parallel.shards import Parameter
from ...parallel.tensor.linear import ColumnLinear, RowLinear
from ...parallel.tensor.sequence import TokenSplit
from .pointwise import add_and_norm, norm_backward, swiglu, swiglu_backward

Backward = Callable[[Tensor], Tensor]  # from an output's gradient to the input's. It holds what it needs until dropped


class Inner(NamedTuple):
    """What comes of a block's inner operation."""

    features: Tensor
    backward: Backward
    again: Callable[[], Tensor] | None = None  # gives the features once more, if that is cheap


def gate(gate_up: Tensor) -> Inner:
    return Inner(swiglu(gate_up), lambda gradient: swiglu_backward(gate_up, gradient), lambda: swiglu(gate_up))


class Block(NamedTuple):
    norm: Parameter
    epsilon: float
    first: ColumnLinear
    inner: Callable[[Tensor], Inner]
    last: RowLinear

    def forward(
        self, stream: Tensor, update: Tensor | None, split: TokenSplit, recompute_cheap: bool
    ) -> tuple[Tensor, Tensor, Backward]:
        """Adds the last block's update to the residual stream, inside the norm's kernel, and gives both anew."""
        stream, features, backward = self._up_to_last(stream, update, split, recompute_cheap)
        update, last_hidden = self.last.forward(features, split)
        return stream, update, partial(backward, last_hidden)

    def backward_from(self, stream: Tensor, update: Tensor | None, split: TokenSplit) -> Backward:
        """That of `forward`, which does not need the last matmul."""
        _, features, backward = self._up_to_last(stream, update, split, recompute_cheap=False)
        return partial(backward, self.last.adapter_hidden(features, split))

    def _up_to_last(
        self, stream: Tensor, update: Tensor | None, split: TokenSplit, recompute_cheap: bool
    ) -> tuple[Tensor, Tensor, Callable[[Tensor | None, Tensor], Tensor]]:
        norm, epsilon, first, inner, last = self
        stream, normed = add_and_norm(stream, update, norm.data, epsilon)
        widened, first_hidden = first.forward(normed, split)
        features, inner_backward, features_again = inner(widened)

        def normed_again() -> Tensor:
            return add_and_norm(stream, None, norm.data, epsilon)[1]

        first_input = _for_later(normed, first.keeps_inputs, normed_again if recompute_cheap else None)
        last_input = _for_later(features, last.keeps_inputs, features_again if recompute_cheap else None)

        def backward(last_hidden: Tensor | None, stream_grad: Tensor) -> Tensor:
            gradient = inner_backward(last.backward(stream_grad, last_input(), last_hidden, split))
            gradient = first.backward(gradient, first_input(), first_hidden, split)
            return back_through_norm(stream, norm, epsilon, gradient, stream_grad)

        return stream, features, backward


def back_through_norm(
    stream: Tensor, norm: Parameter, epsilon: float, normed_grad: Tensor, stream_grad: Tensor | None
) -> Tensor:
    gradient, weight_grad = norm_backward(stream, norm.data, epsilon, normed_grad, stream_grad, norm.trains)
    if weight_grad is not None:
        norm.add_gradient(weight_grad)
    return gradient


def _for_later(value: Tensor, needed: bool, again: Callable[[], Tensor] | None) -> Callable[[], Tensor | None]:
    """Gives the value once, and then lets it go."""
    return (again or [value].pop) if needed else lambda: None
