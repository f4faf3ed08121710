"""Tensor-parallel linear layers. Weights are stored `[out, in]`, and their gradients go straight into fp32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .kernels import add_product, product
from .low_rank import LowRank
from .sequence import TokenSplit
from .shards import Parameter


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
        """This rank's product, and the adapter's hidden values."""
        output = product(inputs, self.weight.data.T, bias)
        return output, self.adapter.forward(inputs, output, split) if self.adapter else None

    def local_backward(self, output_grad: Tensor, split: TokenSplit) -> tuple[Tensor, Tensor | None]:
        """The gradients of the inputs and of the adapter's hidden values."""
        input_grad = product(output_grad, self.weight.data)
        return input_grad, self.adapter.backward(output_grad, input_grad, split) if self.adapter else None

    def queue_weight_gradients(
        self, inputs: Tensor, hidden: Tensor, hidden_grad: Tensor, output_grad: Tensor, split: TokenSplit
    ) -> None:
        inputs, output_grad = inputs.detach(), output_grad.detach()

        def compute() -> None:
            if self.weight.trains:
                add_product(self.weight.grad, output_grad.T, inputs)
                self.weight.on_gradient(self.weight)
            if self.adapter:
                self.adapter.weight_gradients(inputs, hidden, hidden_grad, output_grad, split)

        split.queue_weight_gradient(compute)


class ColumnLinear(Linear):
    """Holds some output features. Takes this rank's tokens, and gives those features of all tokens."""

    def __call__(self, share: Tensor, split: TokenSplit) -> Tensor:
        bias = None if self.bias is None else self.bias.tracked()
        output: Tensor = _ColumnProduct.apply(share, bias, self, split)  # type: ignore[no-untyped-call]
        return output


class RowLinear(Linear):
    """Holds some input features. Takes those features of all tokens, and gives this rank's tokens."""

    def __call__(self, features: Tensor, split: TokenSplit) -> Tensor:
        share: Tensor = _RowProduct.apply(features, self, split)  # type: ignore[no-untyped-call]
        return share if self.bias is None else (share + self.bias.tracked()).to(share.dtype)


class _ColumnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, bias: Tensor | None, layer: Linear, split: TokenSplit) -> Tensor:
        output, hidden = layer.local_forward(split.gather(share).wait(), bias, split)
        # Only the share is kept: gathering it again hides behind the input-gradient product.
        ctx.save_for_backward(share if layer.keeps_inputs else None, hidden)
        ctx.layer, ctx.split = layer, split
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        layer, split, (share, hidden) = ctx.layer, ctx.split, ctx.saved_tensors
        inputs = split.gather(share) if layer.keeps_inputs else None
        input_grad, hidden_grad = layer.local_backward(output_grad, split)
        share_grad = split.overlap(split.sum_and_scatter(input_grad))
        if inputs:
            layer.queue_weight_gradients(inputs.wait(), hidden, hidden_grad, output_grad, split)
        bias_grad = output_grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        return share_grad, bias_grad, None, None


class _RowProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, layer: Linear, split: TokenSplit) -> Tensor:
        output, hidden = layer.local_forward(features, None, split)
        ctx.save_for_backward(features if layer.keeps_inputs else None, hidden)
        ctx.layer, ctx.split = layer, split
        return split.sum_and_scatter(output).wait()

    @staticmethod
    def backward(ctx: Any, share_grad: Tensor) -> tuple[Tensor, None, None]:
        layer, split, (features, hidden) = ctx.layer, ctx.split, ctx.saved_tensors
        output_grad = split.overlap(split.gather(share_grad))
        input_grad, hidden_grad = layer.local_backward(output_grad, split)
        if layer.keeps_inputs:
            layer.queue_weight_gradients(features, hidden, hidden_grad, output_grad, split)
        return input_grad, None, None
