"""The decoder's operations between its matrix products. They work in fp32 and round once."""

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


@fused
def swiglu(gate_up: Tensor) -> Tensor:
    # The SiLU is fp32 inside. Casting first would only double what the eager path keeps for the backward pass.
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up
