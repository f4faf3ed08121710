"""RMSNorm's weight, as the residual stream and attention's heads use it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...parallel.shards import Parameter, Piece
from ...parallel.tensor.fp8 import Fp8, Operand
from ...parallel.tensor.linear import Linear
from .pointwise import add_and_norm, add_and_norm_to_fp8, norm_backward


@dataclass(frozen=True)
class Norm:
    weight: Parameter
    epsilon: float
    zero_centred: bool  # it multiplies by 1 + weight

    @classmethod
    def of(cls, piece: Piece, epsilon: float, zero_centred: bool) -> "Norm":
        return cls(Parameter((piece,), initial=torch.zeros_like if zero_centred else None), epsilon, zero_centred)

    @property
    def gain(self) -> Tensor:
        """The sum is in fp32: in 16 bits a small weight would vanish."""
        return self.weight.data.float() + 1 if self.zero_centred else self.weight.data

    def forward(self, stream: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The residual stream with the update, and its norm."""
        return add_and_norm(stream, update, self.gain, self.epsilon)

    def forward_for(self, linear: Linear, stream: Tensor, update: Tensor | None = None) -> tuple[Tensor, Operand]:
        """Likewise, as that layer takes it."""
        if not linear.takes_fp8:
            return self.forward(stream, update)
        stream, codes, scales = add_and_norm_to_fp8(stream, update, self.gain, self.epsilon)
        return stream, Fp8(codes, scales, stream.dtype)

    def backward(self, stream: Tensor, normed_grad: Tensor, stream_grad: Tensor | None = None) -> Tensor:
        gradient, weight_grad = norm_backward(
            stream, self.gain, self.epsilon, normed_grad, stream_grad, self.weight.trains
        )
        if weight_grad is not None:
            self.weight.add_gradient(weight_grad)
        return gradient
