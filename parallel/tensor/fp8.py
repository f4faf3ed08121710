"""FP8 operands and their matmuls. Each row is cast to e4m3 under a scale of its own.

An input's scale takes its row's largest value to e4m3's largest, so that a model's outliers stay exact. The scales of
weights and gradients are powers of two. Those move only exponents: until it underflows, a value rounds alike however
ranks cut its matrix, and a transposed operand needs no second rounding.
"""

import functools
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UserError, first_line
from ..cublas import add_fp8_matmul
from ..device import fused
from ..shards import Parameter, Piece
from .quantised import QuantisedParameter

E4M3 = torch.float8_e4m3fn
FIRST_CAPABILITY = (8, 9)  # Ada's
ALIGNMENT = 16  # of both sides of a weight, and of the tokens that a weight's gradient sums over
SMALLEST_AMAX = 2.0**-50  # the product of two scales then never underflows
EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True)
class Fp8:
    codes: Tensor  # uint8, which every collective carries
    scales: Tensor  # fp32, by row
    dtype: torch.dtype  # that it stands for

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "Fp8":
        return Fp8(self.codes[rows], self.scales[rows].clone(), self.dtype)  # cuBLAS needs them aligned

    def values(self) -> Tensor:
        return _decoded(self.codes) * self.scales[:, None]


Operand = Tensor | Fp8


def in_fp8(values: Operand, is_input: bool = False) -> Fp8:
    return values if isinstance(values, Fp8) else Fp8(*cast_rows(values, is_input), values.dtype)


@dataclass(eq=False)
class Fp8Parameter(Parameter):
    """A matrix that is cast when a pass first needs it, and again only after it has changed."""

    @functools.cached_property
    def cast(self) -> Fp8:
        return in_fp8(self.data)

    @functools.cached_property
    def transposed(self) -> Fp8:
        """For the input's gradient, which sums over the rows. They must share one scale there."""
        cast, top = self.cast, self.cast.scales.max()
        return Fp8(transpose(cast.codes, cast.scales / top), top.repeat(self.shape[1]), cast.dtype)

    def forget_casts(self) -> None:
        for name in ("cast", "transposed"):
            vars(self).pop(name, None)


@dataclass(eq=False)
class FrozenFp8Parameter(Fp8Parameter, QuantisedParameter):
    """Under LoRA nothing saves the matrix, so `data` has only its codes."""

    scales: Tensor = field(init=False, repr=False)

    @property
    def stored_bytes(self) -> int:
        return 0  # but for its casts

    @functools.cached_property
    def cast(self) -> Fp8:
        return Fp8(self.data, self.scales, self.dtype)

    def values(self) -> Tensor:
        return self.cast.values().to(self.dtype)

    def sources(self) -> list[Piece]:
        return list(self.pieces)

    def allocate(self, dtype: torch.dtype, device: torch.device) -> None:
        self.data = torch.zeros(self.shape, dtype=torch.uint8, device=device)
        self.scales, self.dtype = torch.ones(self.shape[0], device=device), dtype

    def load(self, source: Piece, value: Tensor) -> None:
        rows = dict(self.placed_pieces())[source]
        self.data[rows], self.scales[rows] = cast_rows(value)

    def fill_at_random(self, deviation: float) -> None:
        for piece in self.pieces:
            self.load(piece, self.data.new_empty(piece.shape, dtype=self.dtype).normal_(std=deviation))


def lacks_fp8(gpu: str) -> UserError:
    return UserError(f"The {gpu} has no FP8, which came with Ada and Hopper. Remove `fp8`.")


def check_gpu_for_fp8() -> None:
    """Each generation takes other kernels, which some builds of torch lack."""
    name = torch.cuda.get_device_name()
    if torch.cuda.get_device_capability() < FIRST_CAPABILITY:
        raise lacks_fp8(name)
    output = torch.ones(ALIGNMENT, ALIGNMENT, dtype=torch.bfloat16, device="cuda")
    try:
        ones, total = in_fp8(output), output.float()
        add_outer_products(total, ones, ones, keep=True)
        if not ((fp8_matmul(ones, ones, output) == ALIGNMENT) & (total == ALIGNMENT + 1)).all():
            raise RuntimeError("a trial matmul gave a wrong result")
    except (RuntimeError, OSError) as error:
        raise UserError(
            f"FP8 fails on the {name} with this torch: {first_line(error)}. Upgrade torch, or remove `fp8`."
        ) from None


def fp8_matmul(left: Fp8, right: Fp8, output: Tensor, bias: Tensor | None = None) -> Tensor:
    """Fills `output` with `left @ right.T + bias`. `right` may have more columns, of zeros.

    The tensor cores make the whole sum, with fewer bits than fp32. That errs a twentieth as much as the casts.
    """
    if not output.is_cuda:
        product = left.values() @ right.values()[:, : left.codes.shape[1]].T
        return output.copy_(product if bias is None else product + bias)
    width, extra = output.shape[1], -len(right) % ALIGNMENT
    if extra:
        right = Fp8(F.pad(right.codes, (0, 0, 0, extra)), F.pad(right.scales, (0, extra)), right.dtype)
        wider, bias = output.new_empty(len(left), width + extra), None if bias is None else F.pad(bias, (0, extra))
        return output.copy_(fp8_matmul(left, right, wider, bias)[:, :width])
    factors = _aligned(left.codes).view(E4M3), _aligned(right.codes).view(E4M3).T
    scales = left.scales[:, None], right.scales[None]
    return torch._scaled_mm(*factors, *scales, bias, out_dtype=output.dtype, use_fast_accum=True, out=output)


def add_outer_products(total: Tensor, left: Fp8, right: Fp8, keep: bool) -> None:
    """`total += left.T @ right`, in fp32, as the tokens' terms may all point one way. Only `keep` reads `total`."""
    left_shifts, right_shifts, scale = share_shifts(left.scales, right.scales)
    factors = transpose(left.codes, left_shifts), transpose(right.codes, right_shifts)
    if total.is_cuda and not any(size % ALIGNMENT for size in total.shape):
        add_fp8_matmul(total, *factors, scale, keep)
    else:
        total.addmm_(_decoded(factors[0]) * scale, _decoded(factors[1]).T, beta=int(keep))


@fused("fp8")
def cast_rows(values: Tensor, is_input: bool = False) -> tuple[Tensor, Tensor]:
    """The codes, and each row's scale: the least of its kind that brings the row within 448, or 1.75 x 2**8."""
    amax = values.abs().amax(1).float().clamp(min=SMALLEST_AMAX)
    if is_input:
        scales = amax * (1 / 448)
    else:
        scales = ((amax.view(torch.int32) + (2**21 - 1)) & EXPONENT_BITS).view(torch.float32) / 2**8
    return (values * scales.reciprocal()[:, None]).to(E4M3).view(torch.uint8), scales


@fused("fp8")
def share_shifts(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One scale for a sum over tokens, and the factors by which each token's two rows then shrink.

    The scale is the power of two above the largest product of a token's scales. Each side takes half of the halvings,
    which leaves it twice the range that a scale for each whole tensor would. `right` also takes the mantissa.
    """
    mantissas, exponents = torch.frexp(left * right)
    steps = exponents.max() - exponents
    return (-(steps >> 1)).exp2(), mantissas * (-((steps + 1) >> 1)).exp2(), exponents.max().exp2()


@fused("fp8")
def transpose(codes: Tensor, shifts: Tensor) -> Tensor:
    """Of each row times its shift, with zeros up to the `ALIGNMENT`."""
    return _aligned((_decoded(codes) * shifts[:, None]).to(E4M3).view(torch.uint8).T).contiguous()


def _decoded(codes: Tensor) -> Tensor:
    return codes.view(E4M3).float()


def _aligned(codes: Tensor) -> Tensor:
    extra = -codes.shape[1] % ALIGNMENT
    return F.pad(codes, (0, extra)) if extra else codes
