"""A side of the layer is its inputs with `down`, or its outputs with `up`. How programs share one, and address it."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import blocks, power_of_two

Branch = tuple[int, int, int, int]  # its first hidden value, first factor and first feature, and its number of features


class Side(NamedTuple):
    """The kernels take these as constants, in this order. The branches of the inputs each cover all features."""

    width: int
    hidden: int
    rank: int  # the hidden values of one branch
    rank_block: int
    feature_stride: int  # in the factors
    rank_stride: int
    branches: tuple[Branch, ...]  # those that share their hidden values follow each other
    branch_count: int

    @classmethod
    def of(cls, width: int, hidden: int, rank: int, strides: tuple[int, int], branches: Sequence[Branch]) -> "Side":
        padded = max(16, power_of_two(rank))  # the least that `tl.dot` takes
        return cls(width, hidden, rank, padded, *strides, tuple(sorted(branches)), len(branches))


class Masks(NamedTuple):
    """Of dropout on the inputs."""

    token_keys: Tensor | None = None
    column_keys: Tensor | None = None  # a row for each branch
    least_kept: int | None = None


NO_MASKS = Masks()


def program_count(branches: Sequence[Branch], span: int) -> int:
    """Where none takes more than `span` features, or those of two branches."""
    return sum(blocks(count, span) for *_, count in branches)


def share_out(branches: tuple[Branch, ...], step: int, most: int) -> tuple[int, int]:
    """The least span, in whole steps, for which `most` programs suffice, or one a branch. Also their number."""
    spans = range(step, max(count for *_, count in branches) + step, step)
    first = bisect.bisect_left(spans, True, key=lambda span: program_count(branches, span) <= most)
    span = spans[min(first, len(spans) - 1)]
    return span, program_count(branches, span)


@triton.jit
def find_branch(
    number: tl.tensor, span: tl.tensor, BRANCHES: tl.constexpr, BRANCH_COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The `Branch` of the program with this number, and its place among that branch's programs."""
    own = BRANCHES[0][0]
    factor = BRANCHES[0][1]
    feature = BRANCHES[0][2]
    count = BRANCHES[0][3]
    place = number
    for index in tl.static_range(1, BRANCH_COUNT):
        number -= (BRANCHES[index - 1][3] + span - 1) // span
        own = tl.where(number >= 0, BRANCHES[index][0], own)
        factor = tl.where(number >= 0, BRANCHES[index][1], factor)
        feature = tl.where(number >= 0, BRANCHES[index][2], feature)
        count = tl.where(number >= 0, BRANCHES[index][3], count)
        place = tl.where(number >= 0, number, place)
    return own, factor, feature, count, place


@triton.jit
def tile(
    base: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr = 1,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a part of a matrix, and which of them lie inside."""
    offsets = rows[:, None] * STRIDE + columns[None, :] * COLUMN_STRIDE
    return base + offsets, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def load_tile(
    base: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr = 1,
) -> tl.tensor:
    at, inside = tile(base, rows, columns, height, width, STRIDE, COLUMN_STRIDE)
    return tl.load(at, inside, 0.0)
