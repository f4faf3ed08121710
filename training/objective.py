"""The objective owns the loss: its divisor, the tokens that reach the head, and their weights in the gradient."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..corpus.rows import IGNORED_LABEL, Example
from ..models.decoder import Criterion
from ..parallel.kernels import to_device
from ..parallel.sequence import TokenSplit
from ..parallel.vocabulary import Targets, VocabularyHead


class Objective(Protocol):
    """The loss of one step."""

    def criterion(self, micro_batch: Sequence[Example], loss_scale: float, loss: Tensor) -> Criterion:
        """The criterion adds the micro-batch's part of the step's loss to `loss`, and scales only the gradient."""


class NextTokenLoss:
    """Cross-entropy summed over the step and divided by its labels, so that no grouping changes it.

    Labels are counted before the shift, as LLaMA-Factory counts them: a label on an example's first token adds to the
    divisor, though nothing predicts it.

    Baichuan 2's z-loss adds the mean square of the largest logit, over every token of the step that has a successor,
    labelled or not.
    """

    def __init__(self, step_examples: Sequence[Example], z_loss_weight: float = 0.0) -> None:
        self._divisor = max(1, sum(int((example.labels != IGNORED_LABEL).sum()) for example in step_examples))
        self._z_weight = z_loss_weight / max(1, sum(len(example.ids) - 1 for example in step_examples))

    def criterion(self, micro_batch: Sequence[Example], loss_scale: float, loss: Tensor) -> Criterion:
        def score(head: VocabularyHead, hidden: Tensor, split: TokenSplit) -> Tensor:
            following = np.concatenate([np.append(example.labels[1:], IGNORED_LABEL) for example in micro_batch])
            if self._z_weight:
                ends = np.cumsum([len(example.ids) for example in micro_batch])
                chosen = np.delete(np.arange(len(following)), ends - 1)
            else:
                chosen = np.flatnonzero(following != IGNORED_LABEL)
            ids = to_device(torch.from_numpy(following[chosen]).long(), hidden.device)
            labelled = ids != IGNORED_LABEL
            targets = Targets(
                tokens=to_device(torch.from_numpy(chosen), hidden.device),
                ids=ids,
                gradient_weights=labelled * (loss_scale / self._divisor),
                z_weight=loss_scale * self._z_weight,
            )
            scores, hidden_grad = head.cross_entropy(hidden, targets, split)
            loss.add_((scores.losses * labelled).sum(dtype=torch.float64) / self._divisor)
            loss.add_(scores.largest_logits.square().sum(dtype=torch.float64) * self._z_weight)
            return hidden_grad

        return score
