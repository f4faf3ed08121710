"""Tensor-parallel linear layers. Weights are stored `[out, in]`, and their gradients go straight into fp32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .kernels import add_product, product
from .sequence import TokenSplit
from .shards import Parameter


@dataclass(frozen=True)
class Linear:
    weight: Parameter
    bias: Parameter | None = None

    def parameters(self) -> list[Parameter]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]


class ColumnLinear(Linear):
    """Holds some output features. Takes this rank's tokens, and gives those features of all tokens."""

    def __call__(self, share: Tensor, split: TokenSplit) -> Tensor:
        bias = None if self.bias is None else self.bias.tracked()
        output: Tensor = _ColumnProduct.apply(share, bias, self.weight, split)  # type: ignore[no-untyped-call]
        return output


class RowLinear(Linear):
    """Holds some input features. Takes those features of all tokens, and gives this rank's tokens."""

    def __call__(self, features: Tensor, split: TokenSplit) -> Tensor:
        share: Tensor = _RowProduct.apply(features, self.weight, split)  # type: ignore[no-untyped-call]
        return share if self.bias is None else (share + self.bias.tracked()).to(share.dtype)


class _ColumnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, bias: Tensor | None, weight: Parameter, split: TokenSplit) -> Tensor:
        # Only the share is kept: gathering it again hides behind the input-gradient product.
        ctx.save_for_backward(share)
        ctx.weight, ctx.split = weight, split
        return product(split.gather(share).wait(), weight.data.T, bias)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        weight, split = ctx.weight, ctx.split
        inputs = split.gather(ctx.saved_tensors[0])
        share_grad = split.overlap(split.sum_and_scatter(product(output_grad, weight.data)))
        _queue_weight_gradient(weight, output_grad, inputs.wait(), split)
        bias_grad = output_grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        return share_grad, bias_grad, None, None


class _RowProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Parameter, split: TokenSplit) -> Tensor:
        ctx.save_for_backward(features)
        ctx.weight, ctx.split = weight, split
        return split.sum_and_scatter(product(features, weight.data.T)).wait()

    @staticmethod
    def backward(ctx: Any, share_grad: Tensor) -> tuple[Tensor, None, None]:
        weight, split = ctx.weight, ctx.split
        output_grad = split.overlap(split.gather(share_grad))
        _queue_weight_gradient(weight, output_grad, ctx.saved_tensors[0], split)
        return product(output_grad, weight.data), None, None


def _queue_weight_gradient(weight: Parameter, output_grad: Tensor, inputs: Tensor, split: TokenSplit) -> None:
    output_grad, inputs = output_grad.detach(), inputs.detach()

    def compute() -> None:
        add_product(weight.grad, output_grad.T, inputs)
        weight.on_gradient(weight)

    split.queue_weight_gradient(compute)
