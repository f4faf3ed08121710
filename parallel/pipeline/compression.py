"""Sends what crosses between stages as int8, with a scale for each block of values within a token.

Real models have a few activations that are thousands of times larger than the rest. A small block keeps each from
erasing more than its neighbours, and as no block spans two tokens, the grouping of rows changes nothing.

A message is bytes: every block's scale in bf16, and then the values. The scale is the block's largest magnitude, not
its step, and bf16 has the range of fp32, so the scale of a tiny gradient does not underflow.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..comm.channels import Inbox, Outbox
from ..mesh import Layout

BLOCK = 32  # a token's last block may be shorter
LEVELS = 127  # on either side of zero
SCALE_DTYPE = torch.bfloat16


def compressed_bytes(shape: Sequence[int]) -> int:
    """At most 1.1 a value, if the last axis has 40 or more."""
    return math.prod(shape[:-1]) * (shape[-1] + _blocks(shape[-1]) * SCALE_DTYPE.itemsize)


def compressed_links(layout: Layout, node_of_rank: Sequence[int]) -> tuple[bool, ...]:
    """For each boundary between stages: those that cross nodes anywhere are compressed, or all if none does."""

    def nodes(stage: int) -> list[int]:
        size = layout.tp * layout.replicas
        return [node_of_rank[rank] for rank in layout.rank_order[stage * size : (stage + 1) * size]]

    crossing = tuple(nodes(stage) != nodes(stage + 1) for stage in range(layout.pp - 1))
    return crossing if any(crossing) else (True,) * len(crossing)


def compress(tensor: Tensor) -> Tensor:
    """Each value goes to the nearest level. A block with an Inf or a NaN arrives as NaN."""
    blocks = _in_blocks(tensor)
    peaks = blocks.abs().amax(-1, keepdim=True).float()
    scales = torch.where(peaks.isfinite(), _rounded_up(peaks), torch.nan).to(SCALE_DTYPE)
    levels = (blocks / _within_range(scales, tensor.dtype)).mul_(LEVELS).round_().nan_to_num_(0.0).to(torch.int8)
    values = levels.flatten(-2)[..., : tensor.shape[-1]]
    return torch.cat([scales.flatten().view(torch.uint8), values.flatten().view(torch.uint8)])


def decompress(message: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    scales, values = message.split([len(message) - math.prod(shape), math.prod(shape)])
    levels = _in_blocks(values.view(torch.int8).view(*shape))
    peaks = _within_range(scales.view(SCALE_DTYPE), dtype).view(*levels.shape[:-1], 1)
    blocks = levels.float().div_(LEVELS).mul_(peaks)
    return blocks.flatten(-2)[..., : shape[-1]].to(dtype).contiguous()


class CompressingSender:
    """It works on the tensor's device, so the copy to the host is smaller too."""

    def __init__(self, messages: Outbox) -> None:
        self._messages = messages

    def send(self, tensor: Tensor) -> None:
        self._messages.send(compress(tensor))

    def flush(self, but: int = 0) -> None:
        self._messages.flush(but)


class DecompressingReceiver:
    def __init__(self, messages: Inbox, dtype: torch.dtype) -> None:
        """`messages` gives uint8."""
        self._messages, self._dtype = messages, dtype
        self._shapes: deque[tuple[int, ...]] = deque()

    def expect(self, shapes: Iterable[tuple[int, ...]]) -> None:
        shapes = list(shapes)
        self._shapes.extend(shapes)
        self._messages.expect((compressed_bytes(shape),) for shape in shapes)

    def receive(self) -> Tensor:
        return decompress(self._messages.receive(), self._shapes.popleft(), self._dtype)


def _blocks(width: int) -> int:
    return -(-width // BLOCK)


def _in_blocks(tensor: Tensor) -> Tensor:
    padding = -tensor.shape[-1] % BLOCK
    padded = F.pad(tensor, (0, padding)) if padding else tensor
    return torch.unflatten(padded, -1, (_blocks(tensor.shape[-1]), BLOCK))


def _rounded_up(magnitudes: Tensor) -> Tensor:
    """To a number that bf16, the upper half of an fp32, holds exactly. Rounding down would clip the largest value."""
    return ((magnitudes.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)


def _within_range(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounding up may pass the largest number of `dtype`, and what was finite must stay so."""
    return scales.float().clamp(max=torch.finfo(dtype).max)
