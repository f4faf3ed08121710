"""The decoder's operations between its matmuls, with their gradients. They work in fp32 and round once."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel.device import fused


@fused("norm")
def add_and_norm(stream: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The residual stream with the update, and its RMSNorm."""
    total = stream if update is None else stream + update
    return total, (_unit(total, epsilon)[0] * weight).to(total.dtype)


@fused("norm")
def norm_backward(
    stream: Tensor, weight: Tensor, epsilon: float, normed_grad: Tensor, stream_grad: Tensor | None, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """The stream's gradient, with what passes the norm by, and the weight's if it trains."""
    gradient, weight_grad = _back_through_norm(stream, weight, epsilon, normed_grad.float())
    gradient = gradient if stream_grad is None else gradient + stream_grad
    return gradient.to(stream.dtype), weight_grad if trains else None


@fused("rotation")
def rotate(qkv: Tensor, query_heads: int, norms: Sequence[Tensor], epsilon: float, cos: Tensor, sin: Tensor) -> Tensor:
    """The query's heads and then the key's, of a contiguous `[tokens, all heads, head size]`.

    Without `norms`, whose gradients would need the old values, they are rotated in place.
    """
    heads = qkv[:, : (qkv.shape[1] + query_heads) // 2]
    if not norms:
        return heads.copy_(_rotated(heads, cos, sin))
    parts = zip(heads.tensor_split([query_heads], 1), norms, strict=True)
    return _rotated(torch.cat([_unit(part, epsilon)[0] * norm for part, norm in parts], 1), cos, sin).to(qkv.dtype)


@fused("rotation")
def rotate_backward(
    qkv: Tensor, grads: Sequence[Tensor], norms: Sequence[Tensor], epsilon: float, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    """From the gradients of query, key and value, those of `qkv` and of the norms."""
    parts, norm_grads = [_rotated(grad, cos, -sin) for grad in grads[:2]], []
    for index, (source, norm) in enumerate(zip(qkv.split([grad.shape[1] for grad in grads], 1), norms, strict=False)):
        parts[index], norm_grad = _back_through_norm(source, norm, epsilon, parts[index])
        norm_grads.append(norm_grad)
    return torch.cat([part.to(qkv.dtype) for part in (*parts, grads[2])], 1), norm_grads


@fused("swiglu")
def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


@fused("swiglu")
def swiglu_backward(gate_up: Tensor, output_grad: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    sigmoid = gate.sigmoid()
    common = output_grad * sigmoid
    return torch.cat([common * up * (1 + gate * (1 - sigmoid)), common * gate], -1).to(gate_up.dtype)


def _unit(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Scaled to a mean square of 1, and the factor that does it."""
    x = x.float()
    factor = torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    return x * factor, factor


def _back_through_norm(x: Tensor, weight: Tensor, epsilon: float, output_grad: Tensor) -> tuple[Tensor, Tensor]:
    unit, factor = _unit(x, epsilon)
    unit_grad = output_grad * weight
    gradient = (unit_grad - unit * (unit_grad * unit).mean(-1, keepdim=True)) * factor
    return gradient, (output_grad * unit).flatten(0, -2).sum(0)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
