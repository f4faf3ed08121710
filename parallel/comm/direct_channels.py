"""Channels between stages in one host, which go from GPU to GPU through a ring in the receiver's memory.

The sender copies a part into a slot and announces it. The receiver copies it out and hands the slot back. Both notes
go over gloo, from a thread that has waited for the copy, so nothing on a GPU ever waits for a peer.
"""

import math
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import Tensor

from ..copy_stream import CopyStream, Event
from .group import Group
from .ring import SLOTS, Ring, part_count, parts_of, ring_bytes

KEPT_ON_DEVICE = 2  # unsent messages. Any more wait in pinned host memory


def direct_link_bytes(message_bytes: float, messages: int) -> float:
    """The most device memory that a rank gives to one neighbour, if it sends so many messages in a step."""
    return ring_bytes() + min(messages, KEPT_ON_DEVICE) * message_bytes


class DirectSender:
    def __init__(self, group: Group, peer: int, ring: Ring) -> None:
        self._group, self._peer, self._ring = group, group.ranks[peer], ring
        # Parking waits for a later pass than the one whose result is leaving, so the two cannot share a stream.
        self._copies, self._parking = CopyStream(ring.memory.device), CopyStream(ring.memory.device)
        self._thread = ThreadPoolExecutor(1, initializer=self._copies.use_its_device)
        self._sends: deque[Future[None]] = deque()
        self._kept: list[Future[None]] = []
        self._written = 0  # parts
        self._returns: deque[dist.Work] = deque()  # one for each slot in use, oldest first

    def send(self, tensor: Tensor) -> None:
        tensor = tensor.detach().contiguous()
        self._kept = [send for send in self._kept if not send.done()]
        keep = len(self._kept) < KEPT_ON_DEVICE
        ready: Event = torch.cuda.current_stream().record_event() if tensor.is_cuda else torch.cpu.Event()
        if not keep:
            tensor, ready = self._parking.download(tensor)
        before = self._sends[-1] if self._sends else None
        self._sends.append(self._thread.submit(self._transmit, tensor, ready, before))
        if keep:
            self._kept.append(self._sends[-1])

    def flush(self, but: int = 0) -> None:
        while len(self._sends) > but:
            self._sends.popleft().result()

    def _transmit(self, tensor: Tensor, ready: Event, before: Future[None] | None) -> None:
        """It holds the tensor until the last copy has ended."""
        if before is not None:
            before.result()  # or this message would arrive in the place of one that failed
        ready.wait(self._copies.stream)
        for part in parts_of(tensor):
            if len(self._returns) == SLOTS:
                self._returns.popleft().wait()
            self._ring.write(self._written, part, self._copies)
            self._returns.append(_post(_note(), self._peer, self._group))
            self._copies.mark().synchronize()
            dist.send(_note(self._written, len(part)), self._peer, self._group.handle)
            self._written += 1


class DirectReceiver:
    """What comes early waits in the ring, and so takes no more memory."""

    def __init__(self, group: Group, peer: int, dtype: torch.dtype, ring: Ring) -> None:
        self._group, self._peer, self._dtype, self._ring = group, group.ranks[peer], dtype, ring
        self._copies = CopyStream(ring.memory.device)
        self._thread = ThreadPoolExecutor(1, initializer=self._copies.use_its_device)
        self._expected: deque[tuple[int, ...]] = deque()
        self._unposted = self._read = 0  # parts
        self._announcements: deque[tuple[Tensor, dist.Work]] = deque()
        self._returns: deque[Future[None]] = deque()

    def expect(self, shapes: Iterable[tuple[int, ...]]) -> None:
        for shape in shapes:
            self._expected.append(shape)
            self._unposted += part_count(math.prod(shape) * self._dtype.itemsize)
        self._listen()

    def receive(self) -> Tensor:
        shape, device = self._expected.popleft(), self._ring.memory.device
        with torch.cuda.stream(self._copies.stream):
            tensor = torch.empty(shape, dtype=self._dtype, device=device)
        for part in parts_of(tensor):
            self._take(part)
        if self._copies.stream is not None:
            torch.cuda.current_stream().wait_stream(self._copies.stream)
            tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def _take(self, part: Tensor) -> None:
        while self._returns and (self._returns[0].done() or len(self._returns) >= SLOTS):
            self._returns.popleft().result()
        note, work = self._announcements.popleft()
        work.wait()
        if (found := note.tolist()) != (wanted := [self._read, len(part)]):
            raise RuntimeError(f"Rank {self._peer} sent a part whose number and size are {found}, and not {wanted}")
        self._ring.read(self._read, part, self._copies)
        self._returns.append(self._thread.submit(self._hand_back, self._copies.mark()))
        self._read += 1
        self._listen()

    def _hand_back(self, copied: Event) -> None:
        copied.synchronize()
        dist.send(_note(), self._peer, self._group.handle)

    def _listen(self) -> None:
        while self._unposted and len(self._announcements) < SLOTS:
            note = _note()
            self._announcements.append((note, _post(note, self._peer, self._group)))
            self._unposted -= 1


def _note(number: int = 0, size: int = 0) -> Tensor:
    return torch.tensor([number, size])


def _post(note: Tensor, source: int, group: Group) -> dist.Work:
    """Gloo's send lasts until its receive is posted."""
    work = dist.irecv(note, source, group.handle)
    assert work is not None
    return work
