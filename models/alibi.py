"""ALiBi through the ordinary attention kernels, which take no bias.

The bias `slope * (j - i)` of query i and key j is itself a dot product, so each head gets further channels that
give it. No matrix of scores or biases is ever stored.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel.kernels import to_device
from .attention import Boundaries, attend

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


class Alibi:
    """The bias of one micro-batch for one rank's heads, which every layer shares."""

    def __init__(self, slopes: list[float], head_size: int, positions: Tensor, dtype: torch.dtype) -> None:
        self._head_size = head_size
        # The kernel divides the whole score by sqrt(head size), and the bias must come out undivided.
        factors = to_device(torch.tensor(slopes) * (math.sqrt(head_size) * POSITION_UNIT), positions.device)
        slope_terms, position_terms = _two_terms(factors)[None], _two_terms(positions / POSITION_UNIT)[:, None]
        slope, position = torch.broadcast_tensors(slope_terms[..., [0, 0, 1, 1]], position_terms[..., [0, 1, 0, 1]])
        # Each product with j lies next to its partner with -i, so that the large ones cancel before more is added.
        query, key = torch.stack([slope, -position], -1).flatten(-2), torch.stack([position, slope], -1).flatten(-2)
        zeros = widened_head_size(head_size) - head_size - query.shape[-1]
        self._query, self._key = (F.pad(channels.to(dtype), (0, zeros)) for channels in (query, key))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, examples: Boundaries) -> Tensor:
        added = self._query.shape[-1]
        query, key = torch.cat([self._query, query], -1), torch.cat([self._key, key], -1)
        value = F.pad(value, (0, added))  # flash attention wants one size for all three
        return attend(query, key, value, examples, None, scale=self._head_size**-0.5)[..., :-added]


def _two_terms(values: Tensor) -> Tensor:
    """A term of 8 bits and the rest. bf16 alone could not tell position 1,000 from 1,001."""
    leading = values.bfloat16().float()
    return torch.stack([leading, values - leading], -1)
