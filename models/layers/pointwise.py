"""The decoder's operations between its matmuls, with their gradients. They work in fp32 and round once."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel.device import fused
from ...parallel.tensor.fp8 import cast_rows


@fused("norm")
def add_and_norm(stream: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The residual stream with the update, and its RMSNorm."""
    total = stream if update is None else stream + update
    return total, (_unit(total, epsilon)[0] * weight).to(total.dtype)


@fused("norm")
def add_and_norm_to_fp8(
    stream: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    total, normed = add_and_norm(stream, update, weight, epsilon)
    return total, *cast_rows(normed, is_input=True)


@fused("norm")
def norm_backward(
    stream: Tensor, weight: Tensor, epsilon: float, normed_grad: Tensor, stream_grad: Tensor | None, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """The stream's gradient, with what passes the norm by, and the weight's if it trains."""
    gradient, weight_grad = _back_through_norm(stream, weight, epsilon, normed_grad.float())
    gradient = gradient if stream_grad is None else gradient + stream_grad
    return gradient.to(stream.dtype), weight_grad if trains else None


@fused("rotation")
def rotate(
    qkv: Tensor, query_heads: int, key_heads: int, norms: Sequence[Tensor], epsilon: float, cos: Tensor, sin: Tensor
) -> Tensor:
    """The query's heads and then the key's, of a contiguous `[tokens, all heads, head size]`.

    Without `norms`, whose gradients would need the old values, they are rotated in place. With them, a gate may follow
    each of the query's heads.
    """
    if not norms:
        return qkv[:, :-key_heads].copy_(_rotated(qkv[:, :-key_heads], cos, sin))
    parts = zip(_split_heads(qkv, query_heads, key_heads), norms, strict=False)
    return _rotated(torch.cat([_unit(part, epsilon)[0] * norm for part, norm in parts], 1), cos, sin).to(qkv.dtype)


@fused("rotation")
def rotate_backward(
    qkv: Tensor,
    grads: Sequence[Tensor],
    qkv_grad: Tensor,
    norms: Sequence[Tensor],
    epsilon: float,
    cos: Tensor,
    sin: Tensor,
) -> Sequence[Tensor]:
    """From the gradients of query, key and value, fills their part of `qkv_grad`, and gives those of the norms."""
    heads = grads[0].shape[1], grads[1].shape[1]
    parts, norm_grads = [_rotated(grad, cos, -sin) for grad in grads[:2]], []
    for index, (source, norm) in enumerate(zip(_split_heads(qkv, *heads), norms, strict=False)):
        parts[index], norm_grad = _back_through_norm(source, norm, epsilon, parts[index])
        norm_grads.append(norm_grad)
    for target, part in zip(_split_heads(qkv_grad, *heads), (*parts, grads[2]), strict=True):
        target.copy_(part)
    return norm_grads


@fused("output_gate")
def gate_heads(heads: Tensor, gates: Tensor, norm: Tensor | None, epsilon: float) -> Tensor:
    """Attention's output times the gates' sigmoid or, with a `norm`, DeltaNet's normed output times their SiLU."""
    if norm is None:
        return (heads * gates.float().sigmoid()).to(heads.dtype).flatten(1)
    return (_unit(heads, epsilon)[0] * norm * F.silu(gates.float())).to(heads.dtype).flatten(1)


@fused("output_gate")
def gate_heads_backward(
    heads: Tensor, gates: Tensor, norm: Tensor | None, epsilon: float, output_grad: Tensor, gates_grad: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Fills `gates_grad`, and gives the gradients of the heads and of the norm."""
    gates, sigmoid = gates.float(), gates.float().sigmoid()
    common = output_grad.view_as(heads) * sigmoid
    if norm is None:
        gates_grad.copy_(common * heads * (1 - sigmoid))
        return common.to(heads.dtype), None
    gates_grad.copy_(common * _unit(heads, epsilon)[0] * norm * (1 + gates * (1 - sigmoid)))
    gradient, norm_grad = _back_through_norm(heads, norm, epsilon, common * gates)
    return gradient.to(heads.dtype), norm_grad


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


@fused("swiglu")
def swiglu_to_fp8(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    return cast_rows(swiglu(gate_up), is_input=True)


@fused("swiglu")
def swiglu_backward_to_fp8(gate_up: Tensor, output_grad: Tensor) -> tuple[Tensor, Tensor]:
    return cast_rows(swiglu_backward(gate_up, output_grad))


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


def _split_heads(qkv: Tensor, query_heads: int, key_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    queries, key, value = qkv.split([qkv.shape[1] - 2 * key_heads, key_heads, key_heads], 1)
    return queries[:, :: queries.shape[1] // query_heads], key, value


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Channels past twice the number of angles stay as they are."""
    first, second, rest = x.float().tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
