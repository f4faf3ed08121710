"""Frozen matrices in 4 bits. bitsandbytes quantises each whole matrix, so that no layout changes its values."""

import importlib
import logging
import math
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UserError
from ..device import fused
from ..shards import Parameter, Piece

SOURCE_ELEMENTS = 2**25
BLOCK = 64  # values of the flattened whole matrix that share a scale
LEVELS = 16


@dataclass(frozen=True)
class Quantisation:
    kind: Literal["nf4", "fp4"] = "nf4"
    double: bool = True  # the scales are rounded to 8 bits


@dataclass(eq=False)
class QuantisedParameter(Parameter, ABC):
    """A frozen matrix that is held only in fewer bits."""

    dtype: torch.dtype = field(init=False, repr=False)  # the run's

    @property
    @abstractmethod
    def stored_bytes(self) -> int: ...

    @abstractmethod
    def sources(self) -> list[Piece]:
        """What `load` must be given."""

    @abstractmethod
    def load(self, source: Piece, value: Tensor) -> None:
        """Keeps its part of one of its `sources`."""

    @abstractmethod
    def fill_at_random(self, deviation: float) -> None:
        """For a rehearsal."""


@dataclass(eq=False)
class FourBitParameter(QuantisedParameter):
    """`data` has the codes, two to a byte with the first in the high half, and each row starts on a byte."""

    quantisation: Quantisation = field(kw_only=True)
    unit_rows: int | None = None  # of each matrix, where a tensor is a stack of them
    scales: Tensor = field(init=False, repr=False)
    levels: Tensor = field(init=False, repr=False)  # what each code stands for, before scaling

    @property
    def run(self) -> int:
        """The columns to a scale: a block or, where this rank's columns cut through blocks, a part of one."""
        (_, width), (_, columns) = self.pieces[0].whole_shape, self.pieces[0].box
        return math.gcd(BLOCK, width, columns.start, columns.stop)

    @property
    def stored_bytes(self) -> int:
        rows, columns = self.shape
        return rows * (-(-columns // 2) + columns // self.run * torch.float32.itemsize)

    def sources(self) -> list[Piece]:
        """Whole tensors or, of a stack, a few whole matrices at a time."""
        if self.unit_rows is None:
            return list(dict.fromkeys(Piece.of(piece.name, piece.whole_shape) for piece in self.pieces))
        unit = self.unit_rows * self.shape[1]
        return self.pieces[0].bands(max(1, SOURCE_ELEMENTS // unit) * unit)

    def allocate(self, dtype: torch.dtype, device: torch.device) -> None:
        rows, columns = self.shape
        self.data = torch.empty(rows, -(-columns // 2), dtype=torch.uint8, device=device)
        self.scales = torch.empty(rows, columns // self.run, dtype=torch.float32, device=device)
        self.levels, self.dtype = torch.empty(LEVELS, dtype=torch.float32, device=device), dtype

    def values(self) -> Tensor:
        return dequantise(self.data, self.scales, self.levels, self.run, self.dtype)

    def load(self, source: Piece, value: Tensor) -> None:
        for matrix in source.bands((self.unit_rows or len(value)) * value.shape[1]):
            self._load_matrix(matrix, value[matrix.slices_in(source)])

    def fill_at_random(self, deviation: float) -> None:
        self.data.random_()
        self.scales.fill_(2 * deviation)
        self.levels.copy_(torch.linspace(-1, 1, LEVELS))

    def _load_matrix(self, matrix: Piece, whole: Tensor) -> None:
        packed, scales, levels = _quantised(whole, self.quantisation)
        self.levels.copy_(levels)
        codes = _unpacked(packed)[: whole.numel()].view(whole.shape)
        for piece, rows in self.placed_pieces():
            if piece.name == matrix.name:
                part = piece.overlap(matrix)
                own, in_matrix = part.slices_in(piece)[0], part.slices_in(matrix)
                even = F.pad(codes[in_matrix], (0, piece.shape[1] % 2))
                self.data[rows][own] = even[:, ::2] << 4 | even[:, 1::2]
                row_numbers = torch.arange(in_matrix[0].start, in_matrix[0].stop, device=whole.device)
                run_starts = torch.arange(piece.box[1].start, piece.box[1].stop, self.run, device=whole.device)
                self.scales[rows][own] = scales[(row_numbers[:, None] * whole.shape[1] + run_starts) // BLOCK]


def check_bitsandbytes() -> None:
    # On some CPUs its import would fetch code for inference from the hub through `kernels`, or warn that it cannot.
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)
    try:
        importlib.import_module("bitsandbytes.functional")
    except Exception as error:  # a build for another torch or CUDA raises its own types
        raise UserError(
            f"`quantization_bit` needs bitsandbytes, which cannot be loaded: {error}. Run `pip install -U "
            "bitsandbytes` on every node."
        ) from None
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


@fused("dequantise")
def dequantise(packed: Tensor, scales: Tensor, levels: Tensor, run: int, dtype: torch.dtype) -> Tensor:
    codes = _unpacked(packed)[:, : scales.shape[1] * run]
    return (levels[codes.int()].view(*scales.shape, run) * scales[..., None]).flatten(1).to(dtype)


def _quantised(whole: Tensor, quantisation: Quantisation) -> tuple[Tensor, Tensor, Tensor]:
    """The packed codes and the scales of its flattened values, and the levels."""
    from bitsandbytes import functional

    kind, double = quantisation.kind, quantisation.double
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on the CPU the scales' mean would round with their number, which follows the layout
    packed, state = functional.quantize_4bit(whole, blocksize=BLOCK, compress_statistics=double, quant_type=kind)
    torch.set_num_threads(threads)
    scales = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if double else state.absmax
    return packed.view(-1), scales, state.code


def _unpacked(packed: Tensor) -> Tensor:
    return torch.stack([packed >> 4, packed & 15], -1).flatten(-2)
