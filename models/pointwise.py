"""The decoder's operations between its matrix products. They work in fp32 and round once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel.kernels import fused


def _normalised(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


@fused
def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _normalised(x, weight, epsilon).to(x.dtype)


@fused
def add_and_norm(residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    total = residual + update
    return total, _normalised(total, weight, epsilon).to(total.dtype)


@fused
def split_and_rotate(
    qkv: Tensor, head_counts: list[int], qk_norms: list[Tensor], epsilon: float, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value, each `[tokens, heads, head size]`."""
    query, key, value = qkv.view(len(qkv), sum(head_counts), -1).split(head_counts, dim=1)
    if qk_norms:
        query, key = _normalised(query, qk_norms[0], epsilon), _normalised(key, qk_norms[1], epsilon)
    return _rotated(query, cos, sin).to(qkv.dtype), _rotated(key, cos, sin).to(qkv.dtype), value.contiguous()


def swiglu(gate_up: Tensor) -> Tensor:
    output: Tensor = _SwiGLU.apply(gate_up)  # type: ignore[no-untyped-call]
    return output


class _SwiGLU(torch.autograd.Function):
    """Autograd's own backward takes half as long again when compiled, and keeps more when not."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _swiglu_forward(gate_up.detach())

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> Tensor:
        return _swiglu_backward(ctx.saved_tensors[0].detach(), output_grad)


@fused
def _swiglu_forward(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


@fused
def _swiglu_backward(gate_up: Tensor, output_grad: Tensor) -> Tensor:
    gate, up = gate_up.float().view(len(gate_up), 2, -1).chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    is_gate = torch.arange(2, device=gate_up.device)[:, None] == 0
    derivative = sigmoid * torch.where(is_gate, up * (1 + gate * (1 - sigmoid)), gate)
    return (output_grad[:, None] * derivative).to(gate_up.dtype).flatten(1)
