"""DeepStack: features from within the tower, of which one level is added to the media's tokens after each first layer.

Each TP rank holds those of its own share of the tokens. A level whose layer is on a later stage travels there in the
same message as the stream, below its rows, and its gradient comes back in the same way.
"""

from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ...parallel.device import to_device
from ...parallel.partition import share_length
from ...parallel.tensor.sequence import TokenSplit
from ..media import places_of
from ..micro_batch import MicroBatch
from .tower import Encoded


class DeepStack:
    """Some tokens of a micro-batch on one stage. Without levels or media, a message is just the stream."""

    def __init__(self, levels: int, batch: MicroBatch, tokens: range, split: TokenSplit) -> None:
        places = torch.from_numpy(places_of(batch.media)) if levels and batch.media else torch.zeros(0)
        places = places[(places >= tokens.start) & (places < tokens.stop)] - tokens.start
        self.levels, self._split = levels if len(places) else 0, split
        self._share = share_length(split.tokens, split.group.size)
        self._features: deque[Tensor] = deque()  # of the levels still to be added
        self._gradients: deque[Tensor] = deque()  # of the levels that the backward pass has gone by
        self._rows = batch.ids[:0]  # of the media in this rank's share
        if self.levels:
            rows = places - split.group.index * self._share
            self._rows = to_device(rows[(rows >= 0) & (rows < self._share)], batch.ids.device)

    def message_rows(self, layer: int) -> int:
        """Of what crosses between stages before this layer."""
        return self._share + len(self._rows) * max(0, self.levels - layer)

    def take_from_tower(self, encoded: Sequence[Encoded], stream: Tensor) -> None:
        """Each rank has encoded some frames, whose tokens may lie in any rank's share."""
        for level in range(self.levels):
            whole = stream.new_zeros(self._split.tokens, stream.shape[1])
            for places, _, deep in encoded:
                whole[places] = deep[level].detach()
            self._features.append(self._split.sum_and_scatter(whole).wait()[self._rows])

    def unpack(self, message: Tensor, first_layer: int) -> Tensor:
        """Gives the stream."""
        stream, *features = self._parts(message, first_layer)
        self._features.extend(features)
        return stream.clone() if features else stream  # a layer that kept a view would keep the whole message

    def add_level(self, stream: Tensor) -> Tensor:
        """Not in place, as the layer before has kept its stream."""
        return stream.index_add(0, self._rows, self._features.popleft())

    def pack(self, stream: Tensor) -> Tensor:
        return _joined(stream, self._features)

    def unpack_gradient(self, message: Tensor, next_layer: int) -> Tensor:
        gradient, *later = self._parts(message, next_layer)
        self._gradients.extend(later)
        return gradient

    def note_gradient(self, gradient: Tensor) -> Tensor:
        """The backward pass of `add_level`."""
        self._gradients.appendleft(gradient[self._rows])
        return gradient

    def pack_gradient(self, gradient: Tensor) -> Tensor:
        return _joined(gradient, self._gradients)

    def gradients_for_tower(self) -> Iterable[Tensor]:
        """By level, each of all the tokens. Every rank of the group must take them all."""
        while self._gradients:
            own = self._gradients.popleft()
            share = own.new_zeros(self._share, own.shape[1]).index_copy_(0, self._rows, own)
            yield self._split.overlap(self._split.gather(share))

    def _parts(self, message: Tensor, layer: int) -> tuple[Tensor, ...]:
        return torch.split(message, [self._share, *[len(self._rows)] * max(0, self.levels - layer)])


def _joined(stream: Tensor, levels: deque[Tensor]) -> Tensor:
    """It empties `levels`."""
    message = torch.cat([stream, *levels]) if levels else stream
    levels.clear()
    return message
