"""AdamW on masters and moments in host memory, a bucket at a time.

While the CPU updates one bucket, the next ones' gradients come down and the last one's weights go up. The host thus
needs only a few buckets of each, beside its 12 bytes a weight.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .adamw import AdamSettings, Operands, SlabState, by_decay, round_masters, with_torch
from .host_copies import Copying, CopyLane
from .splits import fill_in_order

BUCKET_ELEMENTS = 2**24
BUCKETS_UNDER_WAY = 3


class _Bucket(NamedTuple):
    own: list[Operands]  # with the device's gradients and weights
    staged: list[Operands]  # with their places in a pinned buffer
    settings: AdamSettings


class HostUpdate:
    def __init__(self, states: Sequence[SlabState], settings: AdamSettings) -> None:
        sample = states[0].slab.data
        self._down, self._up = CopyLane(sample.device), CopyLane(sample.device)
        size = min(BUCKET_ELEMENTS, sum(state.master.numel() for state in states))
        buffers = [
            [self._down.host_buffer(size, dtype) for dtype in (torch.float32, sample.dtype)]
            for _ in range(BUCKETS_UNDER_WAY)
        ]
        self._buckets: list[_Bucket] = []
        for group, its_settings in by_decay(states, settings):
            for own in fill_in_order(((part, len(part.master)) for part in _flat_parts(group, size)), size):
                staged = _staged(own, *buffers[len(self._buckets) % BUCKETS_UNDER_WAY])
                self._buckets.append(_Bucket(own, staged, its_settings))
        self._uploads = [Copying()] * BUCKETS_UNDER_WAY  # the latest from each buffer

    def __call__(self, number: int, learning_rate: float, divisor: float) -> None:
        downloads = list(map(self._download, self._buckets[:BUCKETS_UNDER_WAY]))
        for index, bucket in self._in_turn():
            downloads[index].hold_up_host()
            with_torch(bucket.staged, bucket.settings)(number, learning_rate, divisor)
            downloads += map(self._download, self._buckets[len(downloads) :][:1])

    def publish_masters(self) -> None:
        for _, bucket in self._in_turn():
            round_masters(bucket.staged)

    def _download(self, bucket: _Bucket) -> Copying:
        return self._down.start((part.grad for part in bucket.staged), (part.grad for part in bucket.own))

    def _in_turn(self) -> Iterator[tuple[int, _Bucket]]:
        """Each bucket once its buffer of weights is free. What is then written there goes to the device."""
        for index, bucket in enumerate(self._buckets):
            self._uploads[index % BUCKETS_UNDER_WAY].hold_up_host()
            yield index, bucket
            weights = ([part.weights for part in parts] for parts in (bucket.own, bucket.staged))
            self._uploads[index % BUCKETS_UNDER_WAY] = self._up.start(*weights)
        for upload in self._uploads:
            upload.hold_up_device()


def _flat_parts(group: Sequence[Operands], size: int) -> Iterator[Operands]:
    for operands in group:
        yield from map(Operands, *(tensor.view(-1).split(size) for tensor in operands))


def _staged(own: Sequence[Operands], grads: Tensor, weights: Tensor) -> list[Operands]:
    sizes = [len(part.master) for part in own]
    places = zip(own, grads[: sum(sizes)].split(sizes), weights[: sum(sizes)].split(sizes), strict=True)
    return [part._replace(grad=grad, weights=rounded) for part, grad, rounded in places]
