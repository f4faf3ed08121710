"""DeltaNet's short causal convolution of each channel, its SiLU, and the L2 norm of query and key."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel.device import fused
from .block import with_gradients

L2_EPSILON = 1e-6


@fused("convolution")
def convolve(qkv: Tensor, taps: Tensor, places: Tensor, key_heads: int, key_size: int) -> Sequence[Tensor]:
    """Query and key as `[tokens, heads, size]`, and the values. A token's place in its example limits its window."""
    widths = [key_heads * key_size, key_heads * key_size, qkv.shape[1] - 2 * key_heads * key_size]
    query, key, value = _mixed(qkv, taps, places, key_heads, key_size).to(qkv.dtype).split(widths, 1)
    return query.unflatten(1, (key_heads, -1)), key.unflatten(1, (key_heads, -1)), value


@fused("convolution")
def convolve_backward(
    qkv: Tensor, taps: Tensor, places: Tensor, key_heads: int, key_size: int, grads: Sequence[Tensor], qkv_grad: Tensor
) -> Tensor:
    """Fills `qkv_grad`, and gives the gradient of the taps. It may overwrite `grads`."""
    with torch.enable_grad():
        _, backward = with_gradients(lambda x, w: _mixed(x, w, places, key_heads, key_size), (qkv, taps.float()))
    gradient, taps_grad = backward(torch.cat([grad.flatten(1) for grad in grads], 1).float())
    qkv_grad.copy_(gradient)
    return taps_grad


def _mixed(qkv: Tensor, taps: Tensor, places: Tensor, key_heads: int, key_size: int) -> Tensor:
    inputs = qkv.float()
    total = inputs * taps[:, 0, -1]
    for back in range(1, taps.shape[2]):
        total = total + torch.where(places[:, None] >= back, inputs.roll(back, 0), 0) * taps[:, 0, -1 - back]
    both, value = F.silu(total).tensor_split([2 * key_heads * key_size], 1)
    heads = both.unflatten(1, (2 * key_heads, key_size))
    query, key = (heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_EPSILON)).flatten(1).chunk(2, 1)
    return torch.cat([query * key_size**-0.5, key, value], 1)
