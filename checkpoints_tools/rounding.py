"""Rounds weights to 16 bits without losing what they have learned.

Training starts from weights that lie on the 16-bit grid, so rounding to nearest takes back any update below half the
grid's spacing. Stochastic rounding keeps it on average, at twice the squared error. So it is used only for elements
whose spacing is wide beside the updates around them. Elsewhere those updates are dither enough.

A resumed run must get the weights that it began with: any change to these results needs a new `Rounding`.
"""

import hashlib
import math
from typing import Literal

import torch
from torch import Tensor

from ..parallel.shards import Piece

Rounding = Literal["nearest", "stochastic"]

# Where the spacing is this many times their deviation, rounding to nearest loses 1.4% of normal updates.
WIDE_SPACING = 2
SAMPLED_VALUES = 2**17
SIGNIFICANT = 5  # standard errors
CHUNK_ELEMENTS = 2**17  # so that all passes over them run in the processor's cache

_EXPONENT_BITS, _FRACTION_BITS = 0x7F800000, 23  # of float32


class Rounder:
    """For one piece. Its random bits follow from the tensor's name and the place in it, whatever the layout."""

    def __init__(self, piece: Piece, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._type = dtype, torch.finfo(dtype)
        self._rows = _odd_numbers(f"rows of {piece.name}", piece.whole_shape[0])[piece.slices[0]].to(device)
        self._rows = self._rows.view(-1, *[1] * len(piece.shape[1:]))
        columns = _odd_numbers(f"columns of {piece.name}", math.prod(piece.whole_shape[1:]))
        self._columns = columns.view(piece.whole_shape[1:])[piece.slices[1:]].to(device)

    def __call__(self, exact: Tensor, deviation: Tensor, rows: slice = slice(None)) -> Tensor:
        """`exact` is those rows in fp32, and `deviation` the size of the updates around each. Both are overwritten."""
        if self._type.bits >= 32:
            return exact.to(self._dtype)
        bits, dropped = exact.view(torch.int32), _FRACTION_BITS + round(math.log2(self._type.eps))
        # Below `tiny` the spacing is no longer a share of the value, and too fine to matter.
        limit = deviation.mul_(WIDE_SPACING / self._type.eps).clamp_(min=self._type.tiny)
        is_wide = (limit.view(torch.int32) - (bits & _EXPONENT_BITS)).bitwise_right_shift_(31)  # all ones, or zero
        # Odd, and so under half a spacing either way: a value on the grid stays.
        dither = (self._rows[rows] * self._columns).bitwise_right_shift_(32 - dropped).bitwise_or_(1)
        bits += dither.bitwise_and_(is_wide)
        return exact.to(self._dtype)


def chunks(piece: Piece) -> list[slice]:
    """Of its rows."""
    return [band.slices_in(piece)[0] for band in piece.bands(CHUNK_ELEMENTS)]


def is_as_fine(dtype: torch.dtype, other: torch.dtype) -> bool:
    return torch.finfo(dtype).eps <= torch.finfo(other).eps


def lies_on_grid(value: Tensor, dtype: torch.dtype) -> bool:
    """But for the ends of float16's range."""
    if dtype.itemsize > 2 or is_as_fine(dtype, value.dtype):
        return True
    return all(torch.equal(part.to(dtype).to(part.dtype), part) for part in (value[:1], value))


def narrowed(piece: Piece, value: Tensor, dtype: torch.dtype) -> Tensor:
    """For weights whose start is not at hand. The result depends on where the piece ends."""
    deviation = _deviation_from_grid(value, dtype)
    if deviation is None:
        return value.to(dtype)
    rounder, result = Rounder(piece, dtype, value.device), torch.empty_like(value, dtype=dtype)
    for rows in chunks(piece):
        result[rows] = rounder(value[rows].to(torch.float32, copy=True), torch.tensor(deviation), rows)
    return result


def _deviation_from_grid(value: Tensor, dtype: torch.dtype) -> float | None:
    """Small updates leave values near the grid's points. None if they lie evenly between them at every spacing."""
    sample = value.flatten()[:: value.numel() // SAMPLED_VALUES | 1].float()
    lowest = torch.finfo(torch.float16).tiny  # below it, a float16 source has a grid of its own
    fractions, exponents = torch.frexp(sample[(sample.abs() >= lowest) & sample.isfinite()])
    eps, binades = torch.finfo(dtype).eps, exponents - round(math.log2(lowest))
    sums = binades.bincount(torch.cos(2 * math.pi * (2 * fractions / eps).frac()).double()).tolist()
    for binade, (total, count) in enumerate(zip(sums, binades.bincount().tolist(), strict=True)):
        if abs(total) > SIGNIFICANT * math.sqrt(count / 2):
            # For normal updates, the mean of that cosine is exp(-2 (pi x deviation / spacing)^2).
            spacing = lowest * 2.0 ** (binade - 1) * eps
            return spacing / math.pi * math.sqrt(math.log(count / abs(total)) / 2)
    return None


def _odd_numbers(seed: str, count: int) -> Tensor:
    """A row's times a column's has random high bits, for one multiplication an element."""
    return torch.frombuffer(bytearray(hashlib.shake_128(seed.encode()).digest(4 * count)), dtype=torch.int32) | 1
