"""An optimizer's update of masters and state in host memory, a bucket at a time.

While the CPU updates one bucket, the next ones' gradients come down and the last one's weights go up. The host thus
needs only a few buckets of each, beside those.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from ..parallel.offload.copy_stream import CopyStream, Event
from ..parallel.partition import fill_in_order
from .optimizer import Operands, Optimizer, Update, by_dimensions, round_masters

STAGED_ELEMENTS = 2**25
BUCKETS_UNDER_WAY = 3


class _Bucket(NamedTuple):
    own: list[Operands]  # with the device's gradients and weights
    staged: list[Operands]  # with their places in a pinned buffer
    update: Update


class HostUpdate:
    def __init__(self, operands: Sequence[Operands], optimizer: Optimizer) -> None:
        sample = operands[0].weights
        # Just one, so that when a buffer's gradients are down, its last weights are up.
        self._stream = CopyStream(sample.device)
        size = min(STAGED_ELEMENTS, sum(each.master.numel() for each in operands))
        buffers = [
            [self._stream.host_buffer(size, dtype) for dtype in (torch.float32, sample.dtype)]
            for _ in range(BUCKETS_UNDER_WAY)
        ]
        self._buckets: list[_Bucket] = []
        for group, matrices in by_dimensions(operands):
            for own in fill_in_order(((part, len(part.master)) for part in _flat_parts(group, size)), size):
                staged = _staged(own, *buffers[len(self._buckets) % BUCKETS_UNDER_WAY])
                self._buckets.append(_Bucket(own, staged, optimizer.updater(staged, matrices, offloaded=True)))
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
