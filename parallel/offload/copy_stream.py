"""Copies between a GPU and host memory that run beside its compute. On the CPU they are plain copies."""

from collections.abc import Iterable

import torch
from torch import Tensor

Event = torch.cuda.Event | torch.cpu.Event  # `wait` holds up the device, and `synchronize` the host


class CopyStream:
    """Its copies run in order, each after the work that the device has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def use_its_device(self) -> None:
        """For a new thread, which starts on GPU 0, where every rank would open a context."""
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)

    def host_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        """torch rounds pinned memory up to a power of two."""
        return torch.empty(size, dtype=dtype, pin_memory=self._stream is not None)

    def start(self, destinations: Iterable[Tensor], sources: Iterable[Tensor]) -> Event:
        """The tensors must stay as they are until the event."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for destination, source in zip(destinations, sources, strict=True):
                destination.copy_(source, non_blocking=True)
        return torch.cpu.Event() if self._stream is None else self._stream.record_event(torch.cuda.Event(blocking=True))
