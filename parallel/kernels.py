"""What differs between devices: copies, matrix products, and the fusing of pointwise operations."""

import functools
import os
import shutil
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_fusing = False


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a host tensor without waiting for the GPU's queue to empty."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`. The CPU works in fp32, as its half-precision products are over 20 times slower."""
    dtype = left.dtype
    if not left.is_cuda:
        left, right = left.float(), right.float()
    return (left @ right if bias is None else torch.addmm(bias.to(left.dtype), left, right)).to(dtype)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, with no rounding to half precision before the sum."""
    if left.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif left.is_cuda:
        total.addmm_(left, right)
    elif total.dtype == torch.float32:
        total.addmm_(left.float(), right.float())
    else:
        total += left.float() @ right.float()


def why_fusing_fails() -> str | None:
    """Why `torch.compile` cannot build GPU kernels on this machine, if it cannot."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # where Triton looks
    if not any(map(shutil.which, compilers)):
        return "no C compiler was found (install gcc, or set CC)"
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2, device="cuda"))
    except Exception as error:  # a missing Python.h, no Triton, an old card: each raises its own type
        first_line = str(error).strip().partition("\n")[0]
        return f"torch.compile failed ({type(error).__name__}: {first_line[:200]})"
    return None


def start_fusing() -> None:
    """On all ranks or on none: they must agree on chunk sizes, and round their copies of a weight alike."""
    global _fusing
    _fusing = True
    # Training, evaluation and frozen layers each need their own build of a function, for one shape and then for any.
    torch._dynamo.config.recompile_limit = 64


def fuses(tensor: Tensor) -> bool:
    return _fusing and tensor.is_cuda


def fused(
    function: Callable[Concatenate[Tensor, Arguments], Result],
) -> Callable[Concatenate[Tensor, Arguments], Result]:
    """Compiles a pointwise function for GPU tensors, and runs it as written elsewhere."""

    @functools.cache
    def compiled() -> Callable[Concatenate[Tensor, Arguments], Result]:
        return torch.compile(function)

    @functools.wraps(function)
    def dispatch(first: Tensor, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (compiled() if fuses(first) else function)(first, *args, **kwargs)

    return dispatch
