"""Launching kernels at little cost to the host, which is what limits small micro-batches."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_builds: dict[tuple[object, ...], Any] = {}


def launch(
    kernel: Any,
    programs: int,
    tensors: Sequence[Any],
    counts: Sequence[int],
    constants: tuple[object, ...],
    warps: int = 4,
    stages: int = 3,
) -> None:
    """The kernel's arguments come in these three runs, and it must be marked not to specialise on `counts`.

    `tensors` may have descriptors, whose blocks must follow from the `constants`, and None.
    Triton would work out at every call which build the arguments need, which takes longer than the launch.
    """
    key = (id(kernel), warps, stages, constants, *map(_kind_of, tensors))
    if (build := _builds.get(key)) is None:
        # None if interpreted
        _builds[key] = kernel[(programs,)](*tensors, *counts, *constants, num_warps=warps, num_stages=stages)
    else:
        build[programs, 1, 1](*tensors, *counts, *constants)


def _kind_of(argument: Any) -> object:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16
    return argument and argument.base.dtype


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The first that is no smaller."""
    return 1 << (count - 1).bit_length()


def warps_for(values: int) -> int:
    """16 values a thread, where a program holds so many at once."""
    return min(32, max(1, power_of_two(values) // 512))


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """One on the CPU, where only Triton's interpreter runs kernels."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
