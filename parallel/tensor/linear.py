"""Tensor-parallel linear layers. Weights are stored `[out, in]`, and their gradients go straight into fp32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..device import add_matmul, matmul
from ..shards import Parameter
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

    def local_forward(self, inputs: Tensor, bias: Tensor | None, split: TokenSplit) -> tuple[Tensor, Tensor | None]:
        """This rank's matmul, and the adapter's hidden values."""
        if self.adapter is None:
            return matmul(inputs, self.weight.values().T, bias), None
        # The adapter goes first: the large matmul adds to its result for nothing, and not the other way round.
        output = inputs.new_empty(len(inputs), self.weight.shape[0])
        hidden = self.adapter.forward(inputs, bias, split, output, keep=False)
        add_matmul(output, inputs, self.weight.values().T)
        return output, hidden

    def adapter_hidden(self, inputs: Tensor, split: TokenSplit) -> Tensor | None:
        """All that the backward pass needs of the forward pass."""
        return self.adapter.hidden(inputs, split) if self.adapter else None

    def local_backward(self, output_grad: Tensor, split: TokenSplit) -> tuple[Tensor, Tensor | None]:
        """The gradients of the inputs and of the adapter's hidden values."""
        if self.adapter is None:
            return matmul(output_grad, self.weight.values()), None
        input_grad, hidden_grad = self.adapter.backward(output_grad, split)
        add_matmul(input_grad, output_grad, self.weight.values())
        return input_grad, hidden_grad

    def queue_weight_gradients(
        self, inputs: Tensor, hidden: Tensor | None, hidden_grad: Tensor | None, output_grad: Tensor, split: TokenSplit
    ) -> None:
        def compute() -> None:
            self.add_weight_gradients(inputs, hidden, hidden_grad, output_grad, split)
            self.announce_weight_gradients()

        split.weight_gradients.append(compute)

    def add_weight_gradients(
        self, inputs: Tensor, hidden: Tensor | None, hidden_grad: Tensor | None, output_grad: Tensor, split: TokenSplit
    ) -> None:
        if self.weight.trains:
            add_matmul(self.weight.grad, output_grad.T, inputs, self.weight.continues_sum())
        if self.adapter:
            assert hidden is not None
            assert hidden_grad is not None
            self.adapter.weight_gradients(inputs, hidden, hidden_grad, output_grad, split)

    def announce_weight_gradients(self) -> None:
        """Once a micro-batch, when all of its tokens are added."""
        if self.weight.trains:
            self.weight.on_gradient(self.weight)
        for matrix in (self.adapter.up, self.adapter.down) if self.adapter else ():
            matrix.on_gradient(matrix)

    def add_bias_gradient(self, output_grad: Tensor) -> None:
        if self.bias and self.bias.trains:
            self.bias.add_gradient(output_grad.sum(0, dtype=torch.float32))


class ColumnLinear(Linear):
    """Holds some output features. Takes this rank's tokens, and gives those features of all tokens."""

    def forward(self, share: Tensor, split: TokenSplit) -> tuple[Tensor, Tensor | None]:
        return self.local_forward(split.gather(share).wait(), self.bias.data if self.bias else None, split)

    def backward(self, output_grad: Tensor, share: Tensor | None, hidden: Tensor | None, split: TokenSplit) -> Tensor:
        """`share` is the input, if it `keeps_inputs`. Gathering that again hides behind the input gradient."""
        inputs = None if share is None else split.gather(share)
        input_grad, hidden_grad = self.local_backward(output_grad, split)
        share_grad = split.overlap(split.sum_and_scatter(input_grad))
        if inputs:
            self.queue_weight_gradients(inputs.wait(), hidden, hidden_grad, output_grad, split)
        self.add_bias_gradient(output_grad)
        return share_grad


class RowLinear(Linear):
    """Holds some input features. Takes those features of all tokens, and gives this rank's tokens."""

    def forward(self, features: Tensor, split: TokenSplit) -> tuple[Tensor, Tensor | None]:
        output, hidden = self.local_forward(features, None, split)
        return self.share_of(output, split), hidden

    def share_of(self, local_output: Tensor, split: TokenSplit) -> Tensor:
        share = split.sum_and_scatter(local_output).wait()
        return share + self.bias.data if self.bias else share

    def backward(self, share_grad: Tensor, features: Tensor | None, hidden: Tensor | None, split: TokenSplit) -> Tensor:
        """`features` are the input, if it `keeps_inputs`."""
        output_grad = split.overlap(split.gather(share_grad))
        input_grad, hidden_grad = self.local_backward(output_grad, split)
        if features is not None:
            self.queue_weight_gradients(features, hidden, hidden_grad, output_grad, split)
        self.add_bias_gradient(share_grad)
        return input_grad
