"""One rank of a large layout with its peers faked, for measuring its memory and its compute time in one process.

The metrics that such a rank computes are finite, and mean nothing.
"""

from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .comm.channels import Inbox, Outbox
from .comm.group import Group
from .mesh import Mesh

RECEIVED_DEVIATION = 0.01  # far from both ends of fp16's range
COMPRESSED_BYTES = (0x3A, 0x3E)  # any two from this range make a scale between 0.0007 and 0.05


class FakeMesh(Mesh):
    """The engine still sums a step's metrics over torch's world, which must be this process alone."""

    def sender(self, stage: int) -> Outbox:
        return _DroppedSends()

    def receiver(self, stage: int, dtype: torch.dtype) -> Inbox:
        return _RandomReceives(dtype, self.device)

    def _link_directly(self) -> None:
        """There is no peer to try."""

    def _join(self, rank_sets: Iterable[Sequence[int]], backend: str, purpose: str = "collectives") -> list[Group]:
        mine = (tuple(ranks) for ranks in rank_sets if self.rank in ranks)
        return [_FakeGroup(ranks, ranks.index(self.rank), None, self.traffic) for ranks in mine]


class _FakeGroup(Group):
    """`Group` makes the buffers, and this fills them from the rank's own data."""

    def _start_all_gather(self, whole: Tensor, share: Tensor) -> None:
        parts = whole.chunk(self.size)
        if parts[self.index].data_ptr() == share.data_ptr():
            torch._foreach_copy_([*parts[: self.index], *parts[self.index + 1 :]], [share] * (self.size - 1))
        else:
            torch.cat([share] * self.size, out=whole)  # on a GPU, twice as fast as a copy that broadcasts

    def _start_reduce_scatter(self, share: Tensor, whole: Tensor) -> None:
        share.copy_(whole.view(self.size, *share.shape)[sorted(self.ranks).index(self.ranks[self.index])])

    def _start_pass_on(self, incoming: Tensor, outgoing: Tensor) -> None:
        incoming.copy_(outgoing)

    def _all_to_all(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor]) -> None:
        for taken, given in zip(incoming, outgoing, strict=True):
            common = min(taken.numel(), given.numel())
            taken.view(-1)[:common], taken.view(-1)[common:] = given.view(-1)[:common], 0

    def _all_reduce(self, tensor: Tensor) -> None:
        """The rank's own term stands for the sum."""


class _DroppedSends:
    def send(self, tensor: Tensor) -> None:
        """No stage listens."""

    def flush(self, but: int = 0) -> None:
        """Nothing is under way."""


class _RandomReceives:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._random = torch.Generator(device).manual_seed(0)
        self._expected: deque[tuple[int, ...]] = deque()

    def expect(self, shapes: Iterable[tuple[int, ...]]) -> None:
        self._expected.extend(shapes)

    def receive(self) -> Tensor:
        tensor = torch.empty(self._expected.popleft(), dtype=self._dtype, device=self._device)
        if not tensor.is_floating_point():
            return tensor.random_(*COMPRESSED_BYTES, generator=self._random)
        return tensor.normal_(std=RECEIVED_DEVIATION, generator=self._random)
