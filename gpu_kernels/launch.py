"""The sizes with which kernels are launched. Triton's own helpers for these take microseconds a call."""

import functools

import torch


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
