"""Rounds weights to 16 bits without losing what they have learned.

Training starts from weights that lie on the 16-bit grid, so rounding to nearest takes back any update below half the
grid's spacing. Stochastic rounding keeps it on average, at twice the squared error. So it is used only for elements
whose spacing is wide beside the updates around them. Elsewhere those updates are dither enough.

A resumed run must get the weights that it began with: any change to these results needs a new `Rounding`.
"""

import hashlib
import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...parallel.shards import Piece

Rounding = Literal["nearest", "stochastic"]

# Where the spacing is this many times their deviation, rounding to nearest loses 1.4% of normal updates.
WIDE_SPACING = 2
# A row that would lose less of its update is rounded to nearest: noise in its few large weights would cost more.
BEARABLE_LOSS = 0.02
SAMPLED_COLUMNS = 256
SAMPLED_VALUES = 2**17
SIGNIFICANT = 5  # standard errors
TILE = 1024, 2048  # large enough for a fast matmul, and small enough that malloc reuses its temporaries

_EXPONENT_BITS, _FRACTION_BITS = 0x7F800000, 23  # of float32


class Deviation(NamedTuple):
    """The size of the updates around an element is its row's value times its column's."""

    rows: Tensor
    columns: Tensor


def whole_rows(piece: Piece) -> Piece:
    """The least that can be rounded by itself. A vector counts as one row."""
    return Piece.of(piece.name, piece.whole_shape, piece.rows if piece.box[1:] else None)


def evenly(count: int, size: int) -> slice:
    """About so many of an axis. The stride is odd, as heads and blocks repeat at powers of two."""
    return slice(None, None, size // count | 1)


def as_rows(value: Tensor) -> Tensor:
    return value.flatten(1) if value.dim() > 1 else value.view(1, -1)


def rounded(
    piece: Piece, start: Tensor, exact: Callable[[slice, slice], Tensor], deviation: Deviation, dtype: torch.dtype
) -> Tensor:
    """`exact` gives a tile of `as_rows(start)` with its updates, in fp32, for this function to overwrite.

    The random bits follow from the tensor's name and the place in it, so no layout changes them.
    """
    assert piece == whole_rows(piece)
    result = as_rows(torch.empty(piece.shape, dtype=dtype, device=start.device))
    (height, width), kind = result.shape, torch.finfo(dtype)
    keeps_nearest = _loss_to_nearest(as_rows(start), deviation, kind.eps) < BEARABLE_LOSS
    limits = (deviation.rows * WIDE_SPACING / kind.eps).masked_fill(keeps_nearest, 1e30).float()
    factors, plain = deviation.columns.float(), (keeps_nearest | (dtype.itemsize > 2)).tolist()
    first = piece.rows.start if piece.box[1:] else 0
    row_keys = _odd_numbers(f"rows of {piece.name}", first + height)[first:, None].to(start.device)
    column_keys = _odd_numbers(f"columns of {piece.name}", width).to(start.device)
    dropped_bits = _FRACTION_BITS + round(math.log2(kind.eps))
    for rows, columns in itertools.product(*map(_cuts, result.shape, TILE)):
        values = exact(rows, columns)
        if not all(plain[rows]):
            bits = values.view(torch.int32)
            # Below `tiny` the spacing is no longer a share of the value, and too fine to matter.
            limit = limits[rows].outer(factors[columns]).clamp_(min=kind.tiny).view(torch.int32)
            is_wide = limit.sub_(bits & _EXPONENT_BITS).bitwise_right_shift_(31)  # all ones, or zero
            # Odd, and so under half a spacing either way: a value on the grid stays.
            dither = (row_keys[rows] * column_keys[columns]).bitwise_right_shift_(32 - dropped_bits).bitwise_or_(1)
            bits += dither.bitwise_and_(is_wide)
        result[rows, columns] = values
    return result.view(piece.shape)


def is_as_fine(dtype: torch.dtype, other: torch.dtype) -> bool:
    return torch.finfo(dtype).eps <= torch.finfo(other).eps


def lies_on_grid(value: Tensor, dtype: torch.dtype) -> bool:
    """But for the ends of float16's range."""
    if dtype.itemsize > 2 or is_as_fine(dtype, value.dtype):
        return True
    return all(torch.equal(part.to(dtype).to(part.dtype), part) for part in (value[:1], value))


def narrowed(piece: Piece, value: Tensor, dtype: torch.dtype) -> Tensor:
    """For weights whose start is not at hand. The result depends on where the piece ends."""
    sample, eps = value.flatten()[evenly(SAMPLED_VALUES, value.numel())].float(), torch.finfo(dtype).eps
    deviation = _deviation_from_grid(sample, eps)
    finer = torch.finfo(torch.float16).eps
    # Of weights that began in float16, an eighth are ties in bfloat16, which the least update would tip.
    if deviation is None and finer < eps and not torch.equal(sample.half().float(), sample):
        deviation = (on_finer := _deviation_from_grid(sample, finer)) and on_finer * eps / finer
    if deviation is None:
        return value.to(dtype)
    rows = as_rows(value)
    everywhere = Deviation(torch.full((len(rows),), deviation).double(), torch.ones(rows.shape[1]).double())
    return rounded(piece, value, lambda *tile: rows[tile].to(torch.float32, copy=True), everywhere, dtype)


def _loss_to_nearest(start: Tensor, deviation: Deviation, eps: float) -> Tensor:
    """For each row, the share of its update, if that is normal."""
    sampled = evenly(SAMPLED_COLUMNS, start.shape[1])
    spacings = (start[:, sampled].float().view(torch.int32) & _EXPONENT_BITS).view(torch.float32).double() * eps
    ratios = deviation.rows.outer(deviation.columns[sampled]).div_(spacings).nan_to_num_(1)
    return ratios.square_().mul_(-2 * math.pi**2).exp_().mul_(2).clamp_(max=1).mean(1)


def _deviation_from_grid(sample: Tensor, eps: float) -> float | None:
    """Small updates leave values near the grid's points. None if they lie evenly between them at every spacing."""
    lowest = torch.finfo(torch.float16).tiny  # below it, a float16 source has a grid of its own
    fractions, exponents = torch.frexp(sample[(sample.abs() >= lowest) & sample.isfinite()])
    binades = exponents - round(math.log2(lowest))
    sums = binades.bincount(torch.cos(2 * math.pi * (2 * fractions / eps).frac()).double()).tolist()
    for binade, (total, count) in enumerate(zip(sums, binades.bincount().tolist(), strict=True)):
        if abs(total) > SIGNIFICANT * math.sqrt(count / 2):
            # For normal updates, the mean of that cosine is exp(-2 (pi x deviation / spacing)^2).
            spacing = lowest * 2.0 ** (binade - 1) * eps
            return spacing / math.pi * math.sqrt(math.log(count / abs(total)) / 2)
    return None


def _cuts(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _odd_numbers(seed: str, count: int) -> Tensor:
    """A row's times a column's has random high bits, for one multiplication an element."""
    return torch.frombuffer(bytearray(hashlib.shake_128(seed.encode()).digest(4 * count)), dtype=torch.int32) | 1
