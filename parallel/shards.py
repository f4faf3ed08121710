"""The one description of a shard. Loading, export, the sum of copies and the gradient norm all derive from it."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """A rectangle of a named whole tensor. The rows of a vector are its elements, and it has no columns."""

    name: str
    whole_shape: tuple[int, ...]
    box: tuple[range, ...]

    @classmethod
    def of(
        cls, name: str, whole_shape: tuple[int, ...], rows: range | None = None, columns: range | None = None
    ) -> "Piece":
        """An axis that is not given is held whole."""
        chosen = zip(whole_shape, itertools.chain((rows, columns), itertools.repeat(None)), strict=False)
        return cls(name, whole_shape, tuple(range(size) if part is None else part for size, part in chosen))

    @property
    def rows(self) -> range:
        return self.box[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.box)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(axis.start, axis.stop) for axis in self.box)

    def cut(self, rows: slice) -> "Piece":
        """The part at `rows`, counted from this piece's first row."""
        return replace(self, box=(self.rows[rows], *self.box[1:]))

    def bands(self, elements: int) -> list["Piece"]:
        """Cut by rows into parts of at most so many elements, or of one row."""
        if self.size <= elements:
            return [self]
        height = max(1, elements // math.prod(self.shape[1:]))
        return [self.cut(slice(start, start + height)) for start in range(0, len(self.rows), height)]

    def matrices(self, height: int) -> Iterator[tuple[int, "Piece", range]]:
        """Of a stack of matrices: each one's number, this piece's part of it, and that part's rows in the matrix."""
        for number in range(self.rows.start // height, -(-self.rows.stop // height)):
            first = number * height
            rows = range(max(first, self.rows.start), min(first + height, self.rows.stop))
            yield number, replace(self, box=(rows, *self.box[1:])), range(rows.start - first, rows.stop - first)

    def overlap(self, other: "Piece") -> "Piece":
        """With another piece of the same tensor. It may be empty."""
        axes = zip(self.box, other.box, strict=True)
        return replace(self, box=tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in axes))

    def slices_in(self, outer: "Piece") -> tuple[slice, ...]:
        """This piece's place in the values of one that contains it."""
        axes = zip(self.box, outer.box, strict=True)
        return tuple(slice(axis.start - origin.start, axis.stop - origin.start) for axis, origin in axes)

    def __str__(self) -> str:
        return f"{self.name}[{','.join(f'{axis.start}:{axis.stop}' for axis in self.box)}]"


PieceReader = Callable[[Piece], Tensor]


@dataclass(eq=False)
class Parameter:
    """A plain tensor made of pieces stacked by rows, with an fp32 gradient if it trains.

    It takes no memory until `allocate`.
    """

    pieces: tuple[Piece, ...]
    frozen: frozenset[Piece] = frozenset()
    initial: Callable[[Tensor], Tensor] | None = None  # a vector's values from scratch, given uniform draws below 1
    decayed_vector: bool = False  # weight decay otherwise spares vectors
    gradients_per_micro_batch: int = 1
    finish_gradient: Callable[[], None] | None = None  # changes `grad` in place, after the step's last micro-batch
    data: Tensor = field(init=False, repr=False)
    grad: Tensor = field(init=False, repr=False)
    stale: bool = field(init=False, default=False)  # `grad` is still an earlier step's
    on_gradient: Callable[["Parameter"], None] = field(init=False, repr=False, default=lambda *_: None)

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(len(piece.rows) for piece in self.pieces), *self.pieces[0].shape[1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def trains(self) -> bool:
        return len(self.frozen) < len(self.pieces)

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1 or self.decayed_vector

    def allocate(self, dtype: torch.dtype, device: torch.device) -> None:
        self.data = torch.empty(self.shape, dtype=dtype, device=device)
        if self.trains:
            self.grad = torch.zeros(self.shape, dtype=torch.float32, device=device)

    def values(self) -> Tensor:
        """In the run's precision, however they are stored."""
        return self.data

    def forget_casts(self) -> None:
        """`data` has changed, or is about to, so what was made of it is out of date."""

    def placed_pieces(self) -> Iterator[tuple[Piece, slice]]:
        """Each piece, with the rows that it takes in `data` and `grad`."""
        start = 0
        for piece in self.pieces:
            yield piece, slice(start, start + len(piece.rows))
            start += len(piece.rows)

    def continues_sum(self) -> bool:
        """Ask before writing to `grad`: a step's first writer gets False, and replaces the last step's sum."""
        stale, self.stale = self.stale, False
        return not stale

    def clear_if_stale(self) -> None:
        if not self.continues_sum():
            self.grad.zero_()

    def add_gradient(self, gradient: Tensor) -> None:
        """A frozen parameter ignores it."""
        if self.trains:
            (self.grad.add_ if self.continues_sum() else self.grad.copy_)(gradient)
            self.on_gradient(self)


class Coordinate(NamedTuple):
    """A rank's model-parallel coordinate: its place in one replica."""

    stage: int
    tensor_index: int


Holders = Mapping[Piece, tuple[Coordinate, ...]]  # who holds each piece, in order
