"""DeltaNet's short causal convolution of each channel, its SiLU, and the L2 norm of query and key."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel.device import fused
from .block import with_gradients


@fused("convolution")
def convolve(qkv: Tensor, taps: Tensor, places: Tensor, key_heads: int, key_size: int, epsilon: float) -> Tensor:
    """A token's place in its example limits its window. The query is also divided by the root of its size."""
    return _in_fp32(qkv, taps, places, key_heads, key_size, epsilon).to(qkv.dtype)


@fused("convolution")
def convolve_backward(
    qkv: Tensor,
    taps: Tensor,
    places: Tensor,
    key_heads: int,
    key_size: int,
    epsilon: float,
    mixed_grad: Tensor,
    qkv_grad: Tensor,
) -> Tensor:
    """Fills `qkv_grad`, and gives the gradient of the taps."""
    with torch.enable_grad():
        _, backward = with_gradients(
            lambda x, w: _in_fp32(x, w, places, key_heads, key_size, epsilon), (qkv, taps.float())
        )
    gradient, taps_grad = backward(mixed_grad.float())
    qkv_grad.copy_(gradient)
    return taps_grad


def _in_fp32(qkv: Tensor, taps: Tensor, places: Tensor, key_heads: int, key_size: int, epsilon: float) -> Tensor:
    inputs = qkv.float()
    total = inputs * taps[:, 0, -1]
    for back in range(1, taps.shape[2]):
        total = total + torch.where(places[:, None] >= back, inputs.roll(back, 0), 0) * taps[:, 0, -1 - back]
    both, value = F.silu(total).tensor_split([2 * key_heads * key_size], 1)
    heads = both.unflatten(1, (2 * key_heads, key_size))
    query, key = (heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + epsilon)).flatten(1).chunk(2, 1)
    return torch.cat([query * key_size**-0.5, key, value], 1)
