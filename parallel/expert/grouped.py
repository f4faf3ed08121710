"""One projection of a rank's experts, as grouped matmuls. Their matrices are stacked by rows in one parameter."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..device import add_matmul, fused
from ..shards import Parameter
from .dispatch import Dispatch


class StackedLowRank(NamedTuple):
    """LoRA's A and B for each expert."""

    down: Parameter
    up: Parameter
    scale: float


@dataclass(frozen=True)
class GroupedLinear:
    """It has a row of outputs for each row of the dispatch, and likewise a row of its inputs' gradient."""

    weight: Parameter
    experts: int
    widens: bool  # it takes inputs by token. Otherwise it takes the gradient of its outputs so
    adapter: StackedLowRank | None = None

    def parameters(self) -> list[Parameter]:
        return [self.weight, *(self.adapter[:2] if self.adapter else ())]

    @property
    def trained(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters() if parameter.trains]

    def adapter_hidden(self, inputs: Tensor, dispatch: Dispatch) -> Tensor | None:
        if self.adapter is None:
            return None
        return grouped_matmul(inputs, self._matrices(self.adapter.down).mT, dispatch, self.widens, self.adapter.scale)

    def forward(self, inputs: Tensor, hidden: Tensor | None, dispatch: Dispatch, first_row: int = 0) -> Tensor:
        """Rows before `first_row` may be left out."""
        update = (hidden, self._matrices(self.adapter.up).mT) if self.adapter and hidden is not None else None
        return grouped_matmul(inputs, self._matrices(self.weight).mT, dispatch, self.widens, 1.0, update, first_row)

    def backward(self, output_grad: Tensor, dispatch: Dispatch) -> tuple[Tensor, Tensor | None]:
        """The gradients of the inputs and of the matmul with A."""
        by_token, hidden_grad, update = not self.widens, None, None
        if adapter := self.adapter:
            hidden_grad = grouped_matmul(output_grad, self._matrices(adapter.up), dispatch, by_token, adapter.scale)
            update = hidden_grad, self._matrices(adapter.down)
        return grouped_matmul(output_grad, self._matrices(self.weight), dispatch, by_token, 1.0, update), hidden_grad

    def add_weight_gradients(
        self, inputs: Tensor, hidden: Tensor | None, hidden_grad: Tensor | None, output_grad: Tensor, dispatch: Dispatch
    ) -> None:
        def add(matrix: Parameter, left: Tensor, right: Tensor, by_token: tuple[bool, bool]) -> None:
            total = matrix.grad.unflatten(0, (self.experts, -1))
            add_grouped_products(total, left, right, dispatch, by_token, matrix.continues_sum())

        if self.weight.trains:
            add(self.weight, output_grad, inputs, (not self.widens, self.widens))
        if self.adapter:
            assert hidden is not None
            assert hidden_grad is not None
            add(self.adapter.up, output_grad, hidden, (not self.widens, False))
            add(self.adapter.down, hidden_grad, inputs, (False, self.widens))

    def announce_weight_gradients(self) -> None:
        """Once a micro-batch, when all of its tokens are added."""
        for matrix in self.trained:
            matrix.on_gradient(matrix)

    def _matrices(self, stack: Parameter) -> Tensor:
        return torch.unflatten(stack.values(), 0, (self.experts, -1))


@fused("experts.grouped")
def grouped_matmul(
    inputs: Tensor,
    matrices: Tensor,
    dispatch: Dispatch,
    by_token: bool,
    scale: float = 1.0,
    update: tuple[Tensor, Tensor] | None = None,
    first_row: int = 0,
) -> Tensor:
    """Each row times its expert's one of `[experts, in, out]`. `update` is a second such product, to be added."""
    output = inputs.new_empty(len(dispatch.tokens), matrices.shape[2])
    for expert, rows in enumerate(_rows_by_expert(dispatch)):
        if rows.stop > max(rows.start, first_row):
            if update:
                add_matmul(output[rows], update[0][rows], update[1][expert], keep=False, scale=scale)
            add_matmul(output[rows], _take(inputs, rows, dispatch, by_token), matrices[expert], bool(update), scale)
    return output


@fused("experts.grouped")
def add_grouped_products(
    total: Tensor, left: Tensor, right: Tensor, dispatch: Dispatch, by_token: tuple[bool, bool], keep: bool
) -> None:
    """`total[expert] += left.T @ right` over its rows. Without `keep` it is not read, so an idle one gets zeros."""
    for own, rows in zip(total, _rows_by_expert(dispatch), strict=True):
        if rows.stop > rows.start:
            add_matmul(own, _take(left, rows, dispatch, by_token[0]).T, _take(right, rows, dispatch, by_token[1]), keep)
        elif not keep:
            own.zero_()


def _rows_by_expert(dispatch: Dispatch) -> list[slice]:
    return [slice(*ends) for ends in pairwise(dispatch.offsets.tolist())]


def _take(values: Tensor, rows: slice, dispatch: Dispatch, by_token: bool) -> Tensor:
    return values.index_select(0, dispatch.tokens[rows]) if by_token else values[rows]
