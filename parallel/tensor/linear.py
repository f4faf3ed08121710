"""Tensor-parallel linear layers. Weights are stored `[out, in]`, and their gradients go straight into fp32."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..comm.group import Awaited, Pending
from ..device import add_matmul, matmul
from ..shards import Parameter
from .fp8 import Fp8, Fp8Parameter, Operand, add_outer_products, fp8_matmul, in_fp8
from .low_rank import LowRank
from .sequence import TokenSplit


@dataclass(frozen=True)
class Linear:
    weight: Parameter
    bias: Parameter | None = None
    adapter: LowRank | None = None

    def parameters(self) -> list[Parameter]:
        adapter = [self.adapter.down, self.adapter.up] if self.adapter else []
        return [self.weight, *filter(None, [self.bias]), *adapter]

    @property
    def keeps_inputs(self) -> bool:
        return self.weight.trains or self.adapter is not None

    @property
    def takes_fp8(self) -> bool:
        """Whether it needs its inputs and its outputs' gradient only in FP8. An adapter needs them as they are."""
        return isinstance(self.weight, Fp8Parameter) and self.adapter is None

    def operand(self, values: Operand, is_input: bool) -> Operand:
        """In the form in which it is best sent and kept."""
        return in_fp8(values, is_input) if self.takes_fp8 else values

    def new_output(self, tokens: int, like: Operand) -> Tensor:
        return self.weight.data.new_empty(tokens, self.weight.shape[0], dtype=like.dtype)

    def local_forward(
        self, inputs: Operand, bias: Tensor | None, split: TokenSplit, output: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """This rank's matmul, and the adapter's hidden values."""
        weight, adapter = self.weight, self.adapter
        output = self.new_output(len(inputs), inputs) if output is None else output
        if isinstance(weight, Fp8Parameter):
            fp8_matmul(in_fp8(inputs, is_input=True), weight.cast, output, bias)
            return output, adapter.forward(_plain(inputs), None, split, output, keep=True) if adapter else None
        if adapter is None:
            return matmul(_plain(inputs), weight.values().T, bias, output), None
        # The adapter goes first: the large matmul adds to its result for nothing, and not the other way round.
        hidden = adapter.forward(_plain(inputs), bias, split, output, keep=False)
        add_matmul(output, _plain(inputs), weight.values().T)
        return output, hidden

    def adapter_hidden(self, inputs: Operand, split: TokenSplit) -> Tensor | None:
        """All that the backward pass needs of the forward pass."""
        return self.adapter.hidden(_plain(inputs), split) if self.adapter else None

    def local_backward(self, output_grad: Operand, split: TokenSplit) -> tuple[Tensor, Tensor | None]:
        """The gradients of the inputs and of the adapter's hidden values."""
        weight, adapter = self.weight, self.adapter
        if isinstance(weight, Fp8Parameter):
            input_grad = weight.data.new_empty(len(output_grad), weight.shape[1], dtype=output_grad.dtype)
            fp8_matmul(in_fp8(output_grad), weight.transposed, input_grad)
            return adapter.backward(_plain(output_grad), split, input_grad) if adapter else (input_grad, None)
        if adapter is None:
            return matmul(_plain(output_grad), weight.values()), None
        input_grad, hidden_grad = adapter.backward(_plain(output_grad), split)
        add_matmul(input_grad, _plain(output_grad), weight.values())
        return input_grad, hidden_grad

    def queue_weight_gradients(
        self,
        inputs: Operand,
        hidden: Tensor | None,
        hidden_grad: Tensor | None,
        output_grad: Operand,
        split: TokenSplit,
    ) -> None:
        def compute() -> None:
            self.add_weight_gradients(inputs, hidden, hidden_grad, output_grad, split)
            self.announce_weight_gradients()

        split.weight_gradients.append(compute)

    def add_weight_gradients(
        self,
        inputs: Operand,
        hidden: Tensor | None,
        hidden_grad: Tensor | None,
        output_grad: Operand,
        split: TokenSplit,
    ) -> None:
        weight = self.weight
        if weight.trains and isinstance(weight, Fp8Parameter):
            add_outer_products(weight.grad, in_fp8(output_grad), in_fp8(inputs, is_input=True), weight.continues_sum())
        elif weight.trains:
            add_matmul(weight.grad, _plain(output_grad).T, _plain(inputs), weight.continues_sum())
        if self.adapter:
            assert hidden is not None
            assert hidden_grad is not None
            self.adapter.weight_gradients(_plain(inputs), hidden, hidden_grad, _plain(output_grad), split)

    def announce_weight_gradients(self) -> None:
        """Once a micro-batch, when all of its tokens are added."""
        if self.weight.trains:
            self.weight.on_gradient(self.weight)
        for matrix in (self.adapter.up, self.adapter.down) if self.adapter else ():
            matrix.on_gradient(matrix)

    def add_bias_gradient(self, output_grad: Operand) -> None:
        if self.bias and self.bias.trains:
            self.bias.add_gradient(_plain(output_grad).sum(0, dtype=torch.float32))

    def gather(self, share: Operand, split: TokenSplit, is_input: bool = True) -> Awaited[Operand]:
        return _Gathering([split.gather(part) for part in _parts(self.operand(share, is_input))], share.dtype)


class ColumnLinear(Linear):
    """Holds some output features. Takes this rank's tokens, and gives those features of all tokens."""

    def forward(self, share: Operand, split: TokenSplit) -> tuple[Tensor, Tensor | None]:
        bias = self.bias.data if self.bias else None
        if not split.overlaps:
            return self.local_forward(self.gather(share, split).wait(), bias, split)
        output, hidden = self.new_output(split.tokens, share), {}
        for rows, piece, parts in split.arriving(_parts(self.operand(share, is_input=True))):
            _, hidden[rows.start] = self.local_forward(_joined(parts, share.dtype), bias, piece, output[rows])
        return output, _in_order(hidden)

    def backward(
        self, output_grad: Operand, inputs: Awaited[Operand] | None, hidden: Tensor | None, split: TokenSplit
    ) -> Tensor:
        """If it `keeps_inputs`, those are being gathered again, which hides behind the input gradient."""
        gradient = self.operand(output_grad, is_input=False)
        input_grad, hidden_grad = self.local_backward(gradient, split)
        share_grad = split.overlap(split.sum_and_scatter(input_grad))
        if inputs:
            self.queue_weight_gradients(inputs.wait(), hidden, hidden_grad, gradient, split)
        self.add_bias_gradient(output_grad)
        return share_grad


class RowLinear(Linear):
    """Holds some input features. Takes those features of all tokens, and gives this rank's tokens."""

    def forward(self, features: Operand, split: TokenSplit) -> tuple[Tensor, Tensor | None]:
        if not split.overlaps:
            output, whole_hidden = self.local_forward(features, None, split)
            return self.share_of(output, split), whole_hidden
        hidden: dict[int, Tensor | None] = {}

        def partial(rows: slice, piece: TokenSplit) -> Tensor:
            output, hidden[rows.start] = self.local_forward(features[rows], None, piece)
            return output

        return self._with_bias(split.sum_as_computed(partial)), _in_order(hidden)

    def share_of(self, local_output: Tensor, split: TokenSplit) -> Tensor:
        return self._with_bias(split.sum_and_scatter(local_output).wait())

    def backward(
        self, share_grad: Tensor, features: Operand | None, hidden: Tensor | None, split: TokenSplit
    ) -> Tensor:
        """`features` are the input, if it `keeps_inputs`."""
        output_grad = split.overlap(self.gather(share_grad, split, is_input=False))
        input_grad, hidden_grad = self.local_backward(output_grad, split)
        if features is not None:
            self.queue_weight_gradients(self.operand(features, is_input=True), hidden, hidden_grad, output_grad, split)
        self.add_bias_gradient(share_grad)
        return input_grad

    def _with_bias(self, share: Tensor) -> Tensor:
        return share + self.bias.data if self.bias else share


@dataclass(frozen=True)
class _Gathering:
    parts: list[Pending]
    dtype: torch.dtype

    def wait(self) -> Operand:
        return _joined([part.wait() for part in self.parts], self.dtype)


def _plain(values: Operand) -> Tensor:
    assert isinstance(values, Tensor)
    return values


def _parts(values: Operand) -> list[Tensor]:
    return [values.codes, values.scales] if isinstance(values, Fp8) else [values]


def _joined(parts: Sequence[Tensor], dtype: torch.dtype) -> Operand:
    return Fp8(parts[0], parts[1], dtype) if parts[1:] else parts[0]


def _in_order(hidden: dict[int, Tensor | None]) -> Tensor | None:
    """An adapter's, from those of the pieces by their first rows."""
    found = [each for _, each in sorted(hidden.items()) if each is not None]
    return torch.cat(found) if found else None
