"""An optimizer with fp32 master weights, each replica keeping the state of its own rows (ZeRO-1), or offloading it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from ..parallel.copy_stream import CopyStream, Event
from ..parallel.data.buckets import Slab
from ..parallel.data.weights import WeightGather
from ..parallel.partition import fill_in_order
from .optimizer import Operands, Optimizer, Update, round_masters

STAGED_ELEMENTS = 2**25
BUCKETS_UNDER_WAY = 3


class ShardedOptimizer:
    def __init__(self, optimizer: Optimizer, owned: Sequence[Slab], gather: WeightGather, offloaded: bool) -> None:
        """If `offloaded`, the state is in host memory, and the CPU updates it."""
        self._gather = gather
        self.updates = 0
        self.operands = {slab: _initial_operands(slab, optimizer, offloaded) for slab in owned}
        self._on_host = HostUpdate(self.operands, optimizer) if offloaded and owned else None
        groups = [] if self._on_host else _by_decay(self.operands)
        self._updaters: list[Update] = [self._on_host] if self._on_host else []
        self._updaters += [optimizer.updater(group, decayed, offloaded=False) for group, decayed in groups]

    def publish_masters(self) -> None:
        """Makes the weights of all replicas from masters that were just loaded."""
        if self._on_host:
            self._on_host.publish_masters()
        else:
            round_masters(list(self.operands.values()))
        self._gather.after_loading()

    def step(self, learning_rate: float, gradient_divisor: float) -> None:
        """The divisor undoes the loss scale and clips, inside the update's own pass."""
        self.updates += 1
        for update in self._updaters:
            update(self.updates, learning_rate, gradient_divisor)
        self._gather.after_update()


def _initial_operands(slab: Slab, optimizer: Optimizer, offloaded: bool) -> Operands:
    master = slab.data
    if offloaded or master.dtype != torch.float32:
        master = torch.empty_like(master, dtype=torch.float32, device="cpu" if offloaded else master.device)
    return Operands(master, slab.grad, tuple(torch.zeros_like(master) for _ in optimizer.state), slab.data)


def _by_decay(operands: Mapping[Slab, Operands]) -> Iterator[tuple[list[Operands], bool]]:
    for decayed in (True, False):
        if group := [each for slab, each in operands.items() if slab.parameter.decays == decayed]:
            yield group, decayed


class _Bucket(NamedTuple):
    own: list[Operands]  # with the device's gradients and weights
    staged: list[Operands]  # with their places in a pinned buffer
    update: Update


class HostUpdate:
    """While the CPU updates one bucket, the next ones' gradients come down and the last one's weights go up.

    The host thus needs only a few buckets of each, beside the masters and the state.
    """

    def __init__(self, operands: Mapping[Slab, Operands], optimizer: Optimizer) -> None:
        sample = next(iter(operands)).data
        # Just one, so that when a buffer's gradients are down, its last weights are up.
        self._stream = CopyStream(sample.device)
        size = min(STAGED_ELEMENTS, sum(slab.piece.size for slab in operands))
        buffers = [
            [self._stream.host_buffer(size, dtype) for dtype in (torch.float32, sample.dtype)]
            for _ in range(BUCKETS_UNDER_WAY)
        ]
        self._buckets: list[_Bucket] = []
        for group, decayed in _by_decay(operands):
            for own in fill_in_order(((part, len(part.master)) for part in _flat_parts(group, size)), size):
                staged = _staged(own, *buffers[len(self._buckets) % BUCKETS_UNDER_WAY])
                self._buckets.append(_Bucket(own, staged, optimizer.updater(staged, decayed, offloaded=True)))
        # In the caller's thread, the CPUs would wait while it starts the copies.
        self._worker = ThreadPoolExecutor(1, initializer=self._stream.use_its_device)

    def __call__(self, number: int, learning_rate: float, divisor: float) -> None:
        self._through_buffers(lambda bucket: bucket.update(number, learning_rate, divisor))

    def publish_masters(self) -> None:
        self._through_buffers(lambda bucket: round_masters(bucket.staged))

    def _through_buffers(self, work: Callable[[_Bucket], None]) -> None:
        """The device's later work waits for the new weights. The host's does not."""
        under_way: deque[tuple[_Bucket, Future[None]]] = deque()

        def once_arrived(download: Event, bucket: _Bucket) -> None:
            download.synchronize()
            work(bucket)

        def upload_oldest() -> Event:
            bucket, done = under_way.popleft()
            done.result()
            return self._stream.start((part.weights for part in bucket.own), (part.weights for part in bucket.staged))

        for bucket in self._buckets:
            if len(under_way) == BUCKETS_UNDER_WAY:
                upload_oldest()
            download = self._stream.start((part.grad for part in bucket.staged), (part.grad for part in bucket.own))
            under_way.append((bucket, self._worker.submit(once_arrived, download, bucket)))
        while under_way:
            upload_oldest().wait()


def _flat_parts(group: Sequence[Operands], size: int) -> Iterator[Operands]:
    for operands in group:
        yield from map(Operands.of, *(tensor.view(-1).split(size) for tensor in operands.tensors))


def _staged(own: Sequence[Operands], grads: Tensor, weights: Tensor) -> list[Operands]:
    sizes = [len(part.master) for part in own]
    places = zip(own, grads[: sum(sizes)].split(sizes), weights[: sum(sizes)].split(sizes), strict=True)
    return [part._replace(grad=grad, weights=rounded) for part, grad, rounded in places]
