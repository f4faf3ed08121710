"""Ordered one-way channels between neighbouring stages, which move tensors while the stages compute.

They run over gloo, through pinned host memory on a GPU. A receive posted ahead in NCCL is a kernel that waits on the
GPU, and deadlocks with whatever synchronises the device meanwhile: an allocation, a compilation, a kernel's first load.
Within a host, those of `direct_channels` take their place where they can.
"""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..copy_stream import CopyStream, Event
from .group import Group

RECEIVES_AHEAD = 4
SENDS_AHEAD = 4  # of a stage that waits for no gradient, and could otherwise queue a whole step


class Outbox(Protocol):
    def send(self, tensor: Tensor) -> None:
        """Returns at once. The tensor must not be changed afterwards."""

    def flush(self, but: int = 0) -> None:
        """Waits for all sends `but` the latest so many."""


class Inbox(Protocol):
    def expect(self, shapes: Iterable[tuple[int, ...]]) -> None:
        """Announces the next messages. Both ends know the shapes, so there is no handshake."""

    def receive(self) -> Tensor: ...


class Sender:
    def __init__(self, group: Group, peer: int, device: torch.device) -> None:
        self._group, self._peer = group, group.ranks[peer]
        self._copies = CopyStream(device)
        self._thread = ThreadPoolExecutor(1, initializer=self._copies.use_its_device)
        self._sends: deque[Future[None]] = deque()

    def send(self, tensor: Tensor) -> None:
        self._group.count_sent(self._peer, tensor.nbytes)
        tensor, copied = self._copies.download(tensor) if tensor.is_cuda else (tensor, torch.cpu.Event())
        self._sends.append(self._thread.submit(self._transmit, tensor.contiguous(), copied))

    def flush(self, but: int = 0) -> None:
        while len(self._sends) > but:
            self._sends.popleft().result()

    def _transmit(self, tensor: Tensor, copied: Event) -> None:
        copied.synchronize()
        dist.send(tensor, self._peer, self._group.handle)


class Receiver:
    def __init__(self, group: Group, peer: int, dtype: torch.dtype, device: torch.device) -> None:
        self._group, self._peer = group, group.ranks[peer]
        self._dtype, self._device = dtype, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._expected: deque[tuple[int, ...]] = deque()
        self._posted: deque[tuple[Tensor, dist.Work]] = deque()

    def expect(self, shapes: Iterable[tuple[int, ...]]) -> None:
        self._expected.extend(shapes)
        self._post()

    def receive(self) -> Tensor:
        buffer, work = self._posted.popleft()
        work.wait()
        self._post()
        if self._stream is None:
            return buffer
        with torch.cuda.stream(self._stream):
            tensor = buffer.to(self._device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._stream)
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def _post(self) -> None:
        while self._expected and len(self._posted) < RECEIVES_AHEAD:
            buffer = torch.empty(self._expected.popleft(), dtype=self._dtype, pin_memory=self._stream is not None)
            work = dist.irecv(buffer, self._peer, self._group.handle)
            assert work is not None
            self._posted.append((buffer, work))
