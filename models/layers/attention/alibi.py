"""Attention with ALiBi's bias, for one micro-batch and one rank's heads. No matrix of scores or biases is stored.

torch's kernels take no such bias, so it has a kernel of its own. Where that cannot run, as in a segment, they serve
all the same: the bias `slope * (j - i)` of query i and key j is itself a dot product, so each head gets further
channels that give it.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ....parallel.device import fusing, gpu_generation, to_device
from ...micro_batch import Boundaries
from ..block import Context, Inner
from .earlier_keys import with_earlier_keys
from .sdpa import attend

KERNEL_HEAD_SIZES = (16, 32, 64, 128)
POSITION_UNIT = 16  # keeps late positions within the range of fp16. A power of two, so nothing is rounded


def widened_head_size(head_size: int) -> int:
    """Eight channels for the bias, and zeros up to a size that flash attention has a kernel of its own for.

    It runs 136 channels on its kernel for 192 anyway, and some builds of torch then write past a buffer.
    """
    return -(-(head_size + 8) // 64) * 64


def alibi_slopes(heads: int) -> list[float]:
    """Of all heads. Those past the largest power of two fall between the others."""
    power = 2 ** (heads.bit_length() - 1)
    exponents = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return [2 ** (-4 * exponent / power) for exponent in exponents]


def has_kernel(generation: int, value_bytes: int, head_size: int) -> bool:
    return generation >= 8 and value_bytes == 2 and head_size in KERNEL_HEAD_SIZES


def alibi_attention(
    slopes: list[float], head_size: int, positions: Tensor, examples: Boundaries, dtype: torch.dtype
) -> Callable[[Tensor, Context], Inner]:
    device = positions.device
    if examples.segment or not (fusing() and has_kernel(gpu_generation(device), dtype.itemsize, head_size)):
        return WidenedAlibi(slopes, head_size, positions, examples, dtype)
    from ....gpu_kernels import alibi

    tiles, on_device = to_device(alibi.tile_table(examples.lengths), device), to_device(torch.tensor(slopes), device)
    blocks = alibi.HOPPER if gpu_generation(device) == 9 else alibi.OTHERS

    def by_kernel(features: Tensor, _: Context) -> Inner:
        shared = (features.view(len(features), 3 * len(slopes), -1), tiles, on_device, blocks)
        output, normalisers = alibi.forward(*shared)
        return Inner(output.flatten(1), lambda grad: alibi.backward(*shared, output, normalisers, grad).flatten(1))

    return by_kernel


class WidenedAlibi:
    def __init__(
        self, slopes: list[float], head_size: int, positions: Tensor, examples: Boundaries, dtype: torch.dtype
    ) -> None:
        self._head_size, self._examples = head_size, examples
        # The kernel divides the whole score by sqrt(head size), and the bias must come out undivided.
        factors = to_device(torch.tensor(slopes) * (math.sqrt(head_size) * POSITION_UNIT), positions.device)
        slope_terms, position_terms = _two_terms(factors)[None], _two_terms(positions / POSITION_UNIT)[:, None]
        slope, position = torch.broadcast_tensors(slope_terms[..., [0, 0, 1, 1]], position_terms[..., [0, 1, 0, 1]])
        # Each product with j lies next to its partner with -i, so that the large ones cancel before more is added.
        query, key = torch.stack([slope, -position], -1).flatten(-2), torch.stack([position, slope], -1).flatten(-2)
        zeros = widened_head_size(head_size) - head_size - query.shape[-1]
        self._query, self._key = (F.pad(channels.to(dtype), (0, zeros)) for channels in (query, key))

    def __call__(self, features: Tensor, context: Context) -> Inner:
        size, added = self._head_size, self._query.shape[-1]
        query, key, value = features.view(len(features), -1, size).chunk(3, dim=1)
        query, key = torch.cat([self._query, query], -1), torch.cat([self._key, key], -1)
        inputs = (query, key, F.pad(value, (0, added)))  # flash attention wants one size for all three
        output, back_through_attention = with_earlier_keys(self._attend, inputs, context)

        def backward(output_grad: Tensor) -> Tensor:
            query_grad, key_grad, value_grad = back_through_attention(output_grad)
            return torch.cat([query_grad[..., added:], key_grad[..., added:], value_grad[..., :size]], 1).flatten(1)

        return Inner(output, backward)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = attend(query, key, value, self._examples, None, scale=self._head_size**-0.5)
        return output[..., : self._head_size].flatten(1)


def _two_terms(values: Tensor) -> Tensor:
    """A term of 8 bits and the rest. bf16 alone could not tell position 1,000 from 1,001."""
    leading = values.bfloat16().float()
    return torch.stack([leading, values - leading], -1)
