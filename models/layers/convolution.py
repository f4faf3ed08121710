"""DeltaNet's short causal convolution of each channel, its SiLU, and the L2 norm of query and key."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...parallel.device import fused
from .block import with_gradients

Settings = tuple[Tensor, Tensor, int, int, float]  # what `convolve` takes after its input
# From the gradients of the output and of the new tail, it fills the input's, and gives the taps' and the old tail's.
Backward = Callable[[Tensor, Tensor | None, Tensor], Sequence[Tensor]]


def convolve_across_cuts(
    qkv: Tensor, tail: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor | None, Backward]:
    """A segment has a `tail`, the last inputs before it that its window reaches, and gives the next one's."""
    if tail is None:
        return (
            convolve(qkv, *settings),
            None,
            lambda grad, _, qkv_grad: [convolve_backward(qkv, *settings, grad, qkv_grad)],
        )
    first = max(0, len(tail) + len(qkv) - (settings[0].shape[2] - 1))

    def backward(mixed_grad: Tensor, tail_grad: Tensor | None, qkv_grad: Tensor) -> Sequence[Tensor]:
        inputs = torch.cat([tail, qkv])
        gradient = torch.empty_like(inputs)
        taps_grad = convolve_backward(inputs, *settings, F.pad(mixed_grad, (0, 0, len(tail), 0)), gradient)
        if tail_grad is not None:
            gradient[first:] += tail_grad
        qkv_grad.copy_(gradient[len(tail) :])
        return taps_grad, gradient[: len(tail)].clone()

    joined = torch.cat([tail, qkv])
    return convolve(joined, *settings)[len(tail) :], joined[first:].clone(), backward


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
