"""A few slots of a rank's device memory, which its neighbour in the same host writes into."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..copy_stream import CopyStream

SLOTS = 4
SLOT_BYTES = 2**25  # a larger message goes in parts


class PeerMemory(Protocol):
    """Device memory that other processes can map. It is known by its address, and any thread may call."""

    device: torch.device

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def export(self, address: int) -> bytes: ...

    def open(self, handle: bytes) -> int:
        """Maps what another process has exported."""

    def close(self, address: int) -> None: ...

    def copy(self, target: int, source: int, size: int, stream: torch.cuda.Stream | None) -> None:
        """Only queues it. The source may be pinned host memory."""


@dataclass(frozen=True)
class Ring:
    """As one end sees it. Parts are flat bytes, and their numbers take the slots in turn."""

    memory: PeerMemory
    address: int

    def write(self, number: int, part: Tensor, copies: CopyStream) -> None:
        self.memory.copy(self._slot(number), part.data_ptr(), part.nbytes, copies.stream)

    def read(self, number: int, part: Tensor, copies: CopyStream) -> None:
        self.memory.copy(part.data_ptr(), self._slot(number), part.nbytes, copies.stream)

    def _slot(self, number: int) -> int:
        return self.address + number % SLOTS * SLOT_BYTES


def ring_bytes() -> int:
    return SLOTS * SLOT_BYTES


def part_count(size: int) -> int:
    return -(-size // SLOT_BYTES)


def parts_of(tensor: Tensor) -> tuple[Tensor, ...]:
    """Views of a contiguous tensor's bytes."""
    return tensor.view(-1).view(torch.uint8).split(SLOT_BYTES) if tensor.numel() else ()
