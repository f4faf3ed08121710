"""A loss owns its divisor, the tokens that reach the head, and their weights in the gradient."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...corpus.rows.example import IGNORED_LABEL, Example
from ...models.decoder import Criterion
from ...parallel.device import to_device
from ...parallel.tensor.sequence import TokenSplit
from ...parallel.tensor.vocabulary import VocabularyHead


class Loss(Protocol):
    """What to compute of some examples."""

    examples: Sequence[Example]
    together: int  # so many in a row stay in one micro-batch
    metrics: Sequence[str]  # the names of its sums. One that trains has the loss first

    def criterion(self, micro_batch: Sequence[int], loss_scale: float, sums: Tensor) -> Criterion:
        """For the examples at these indices. It adds their part to `sums`, and scales only the gradient."""


class LogProbabilities:
    """That of each example's labels, summed over its tokens. It has no gradient."""

    def __init__(self, examples: Sequence[Example], together: int) -> None:
        self.examples, self.together = examples, together
        self.metrics: Sequence[str] = [str(index) for index in range(len(examples))]

    def criterion(self, micro_batch: Sequence[int], loss_scale: float, sums: Tensor) -> Criterion:
        def score(head: VocabularyHead, hidden: Tensor, split: TokenSplit) -> None:
            examples = [self.examples[index] for index in micro_batch]
            losses = head.losses(hidden, *predicting_tokens(examples, hidden.device), split)
            sums[to_device(torch.tensor(micro_batch), hidden.device)] = -sum_by_example(losses, examples)

        return score


def predicting_tokens(
    examples: Sequence[Example], device: torch.device, unlabelled_too: bool = False
) -> tuple[Tensor, Tensor]:
    """The places of the tokens that a label follows, with the examples laid end to end, and those labels."""
    following = np.concatenate([np.append(example.labels[1:], IGNORED_LABEL) for example in examples])
    if unlabelled_too:
        chosen = np.delete(np.arange(len(following)), np.cumsum([len(example.ids) for example in examples]) - 1)
    else:
        chosen = np.flatnonzero(following != IGNORED_LABEL)
    return to_device(torch.from_numpy(chosen), device), to_device(torch.from_numpy(following[chosen]).long(), device)


def predicted_labels(examples: Sequence[Example]) -> NDArray[np.int64]:
    return np.array([(example.labels[1:] != IGNORED_LABEL).sum() for example in examples], dtype=np.int64)


def sum_by_example(losses: Tensor, examples: Sequence[Example]) -> Tensor:
    """One by one: a scatter would add in another order each time on a GPU."""
    return torch.stack([part.sum() for part in losses.double().split(predicted_labels(examples).tolist())])
