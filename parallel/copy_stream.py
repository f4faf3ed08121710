"""Copies to and from a GPU that run beside its compute. On the CPU they are plain copies."""

from collections.abc import Iterable

import torch
from torch import Tensor

Event = torch.cuda.Event | torch.cpu.Event  # `wait` holds up the device, and `synchronize` the host


class CopyStream:
    """Its copies run in order. Those that it starts itself follow the work that the device has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def use_its_device(self) -> None:
        """For a new thread, which starts on GPU 0, where every rank would open a context."""
        if self.stream is not None:
            torch.cuda.set_device(self.stream.device)

    def host_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        """torch rounds pinned memory up to a power of two."""
        return torch.empty(size, dtype=dtype, pin_memory=self.stream is not None)

    def start(self, destinations: Iterable[Tensor], sources: Iterable[Tensor]) -> Event:
        """The tensors must stay as they are until the event."""
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for destination, source in zip(destinations, sources, strict=True):
                destination.copy_(source, non_blocking=True)
        return self.mark()

    def download(self, tensor: Tensor) -> tuple[Tensor, Event]:
        """Into new pinned memory. The caller may let go of the tensor at once."""
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self.stream is not None)
        if self.stream is not None:
            tensor.record_stream(self.stream)
        return host, self.start([host], [tensor])

    def mark(self) -> Event:
        """The end of the copies so far. A thread that waits for it sleeps."""
        return torch.cpu.Event() if self.stream is None else self.stream.record_event(torch.cuda.Event(blocking=True))
