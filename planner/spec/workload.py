"""What is to be trained: the model, and a typical step of its rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...corpus.batches.order import regroup, replica_shares
from ...models.architecture import Architecture
from ...models.flops import TrainingFlops
from ...models.tuning import FULL, Tuning
from ...optim.adamw import AdamW
from ...optim.optimizer import Optimizer


class TokenCounts(NamedTuple):
    """An example, a preference pair or a micro-batch."""

    length: float
    squares: float  # of its sequences' lengths
    labels: float

    @classmethod
    def of_sequences(cls, length: int, sequences: int = 1) -> "TokenCounts":
        return cls(sequences * length, sequences * length**2, sequences * length)


class MediaLoad(NamedTuple):
    """A frame's size is in tokens."""

    share: float  # of all tokens
    mean_frame: float  # over their tokens
    largest_frame: int


@dataclass(frozen=True, eq=False)
class Workload:
    architecture: Architecture
    step: Sequence[TokenCounts]
    longest: int  # the tokens of the longest example or pair in the data
    value_bytes: int = 2  # of the compute dtype
    tuning: Tuning = FULL
    compressed: bool = False
    media: MediaLoad | None = None
    optimizer: Optimizer = field(default_factory=AdamW)
    together: int = 1  # sequences in each of the step's rows
    head_forwards: int = 1
    aux_loss_coefficient: float = 0.0

    @property
    def longest_sequence(self) -> int:
        return self.longest // self.together

    @functools.cached_property
    def uniform(self) -> bool:
        return {row.length for row in self.step} == {self.longest}

    @functools.cached_property
    def tokens(self) -> float:
        return sum(row.length for row in self.step)

    @functools.cached_property
    def flops(self) -> TrainingFlops:
        return TrainingFlops.of(self.architecture, self.tuning)

    @functools.cached_property
    def row_flops(self) -> list[int]:
        return [self.flops.of_length(round(row.length)) for row in self.step]

    def with_mean_rows(self) -> "Workload":
        (mean,) = typical_step(self.step, 1)
        return replace(self, step=[mean] * len(self.step), longest=round(mean.length))


class MicroBatches(tuple[TokenCounts, ...]):
    """One replica's, in a step. Many candidates share them, and so what follows from them."""

    @functools.cached_property
    def mean(self) -> TokenCounts:
        return TokenCounts(*(sum(values) / len(values) for values in zip(*self, strict=True)))

    @functools.cached_property
    def loads(self) -> list[float]:
        """Each in proportion to the mean."""
        return [tokens.length / self.mean.length for tokens in self]

    @functools.cached_property
    def lightest(self) -> NDArray[np.float64]:
        """At n: the load of the n lightest together."""
        return np.cumsum([0, *sorted(self.loads)])


@functools.lru_cache(maxsize=1024)
def micro_batches_of(workload: Workload, replicas: int, limit: int) -> MicroBatches:
    """Those of the replica with the most to do, as the engine groups them."""
    rows = _dearest_share(workload, replicas)
    (groups,) = regroup([round(row.length) for row in rows], workload.flops.of_length, 1, limit)

    @functools.cache
    def total(*together: TokenCounts) -> TokenCounts:
        return TokenCounts(*map(sum, zip(*together, strict=True)))

    return MicroBatches(total(*map(rows.__getitem__, group)) for group in groups)


@functools.lru_cache(maxsize=64)
def _dearest_share(workload: Workload, replicas: int) -> list[TokenCounts]:
    costs = workload.row_flops
    dearest = max(replica_shares(costs, replicas), key=lambda share: sum(map(costs.__getitem__, share)))
    return [workload.step[index] for index in dearest]


def typical_step(sample: Sequence[TokenCounts], rows: int) -> list[TokenCounts]:
    """The means of `rows` equal slices of the sample by length, which keeps both its spread and its mean."""
    ordered = np.repeat(np.array(sorted(sample), dtype=np.float64), -(-rows // len(sample)), axis=0)
    sums = np.vstack([np.zeros(3), ordered.cumsum(0)])
    cuts, places = np.linspace(0, len(ordered), rows + 1), np.arange(len(sums))
    means = np.diff([np.interp(cuts, places, column) for column in sums.T]).T * rows / len(ordered)
    return [TokenCounts(*row) for row in means.round().tolist()]
