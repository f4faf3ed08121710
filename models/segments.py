"""Token-level pipelining: a long example goes through a stage in segments, each a pass of its own."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from torch import Tensor


@dataclass
class Cut:
    """What crosses between two segments in one block. Only their backward passes hold it, so it ends with them."""

    values: Sequence[Tensor] = ()  # from the earlier one
    gradients: Sequence[Tensor] = ()  # from the later one


@dataclass(frozen=True)
class Segment:
    tokens: range  # in its micro-batch
    positions: range  # in its example
    example_length: int
    _before: defaultdict[Hashable, Cut]
    _after: defaultdict[Hashable, Cut]

    @property
    def is_last(self) -> bool:
        return self.positions.stop == self.example_length

    def take_cuts(self, block: Hashable) -> tuple[Cut, Cut]:
        """Before and after it. At an end of the example, nothing will come through."""
        return self._before.pop(block, Cut()), Cut() if self.is_last else self._after[block]


def segments_of(lengths_by_example: Sequence[Sequence[int]]) -> Iterator[Segment]:
    """Of a micro-batch, on one stage."""
    first = 0
    for lengths in lengths_by_example:
        cuts = [(position, defaultdict[Hashable, Cut](Cut)) for position in accumulate(lengths, initial=0)]
        for (start, before), (stop, after) in pairwise(cuts):
            yield Segment(range(first + start, first + stop), range(start, stop), sum(lengths), before, after)
        first += sum(lengths)
