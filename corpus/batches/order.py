"""Which examples form step n: a pure function of the data's size, the seed and n."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class BatchOrder:
    examples: int
    global_batch: int
    seed: int
    shuffle: bool = True
    # An epoch is a whole number of these: filled up with its own first examples or, with `drop_last`, cut short.
    epoch_multiple: int = 1
    drop_last: bool = False

    @property
    def epoch_length(self) -> int:
        whole, rest = divmod(self.examples, self.epoch_multiple)
        return (whole + (rest > 0 and not self.drop_last)) * self.epoch_multiple

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.epoch_length // self.global_batch)

    def step_examples(self, step: int) -> list[int]:
        """`step` counts from 0. An epoch's last step may be short."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        start = step_in_epoch * self.global_batch
        return self.of_epoch(epoch, start, min(start + self.global_batch, self.epoch_length)).tolist()

    def of_epoch(self, epoch: int, start: int, stop: int) -> Tensor:
        """The examples at these places."""
        places = torch.arange(start, stop) % self.examples
        return _permutation(self.examples, self.seed + epoch)[places] if self.shuffle else places


@functools.lru_cache(maxsize=1)
def _permutation(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))
