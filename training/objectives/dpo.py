"""The stage `dpo`. A pair is two examples in a row: the chosen answer, and then the rejected one."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from ...corpus.batches.examples import Examples
from ...corpus.rows.example import Example
from ...models.decoder import Criterion, Final
from ...parallel.comm.group import Group
from ...parallel.device import to_device
from ...parallel.tensor.vocabulary import Targets
from ..config.settings import Settings
from ..engine.loss import Labels, predicted_labels
from .objective import ACCURACY, Objective

METRICS = ("loss", "rewards/chosen", "rewards/rejected", ACCURACY, "rewards/margins", "logps/chosen", "logps/rejected")


class DpoSettings(Settings):
    """DPO"""

    rows = "preference pairs"

    pref_loss: Literal["sigmoid", "hinge", "ipo", "orpo", "simpo"] = "sigmoid"
    """The [loss of a pair](fine-tuning.md#dpo)"""
    pref_beta: PositiveFloat = 0.1
    """Its beta"""
    pref_ftx: NonNegativeFloat = 0
    """Adds this multiple of the chosen answer's mean token loss"""
    dpo_label_smoothing: Annotated[float, Field(ge=0, le=0.5)] = 0
    """For `sigmoid`: the share of preferences that are taken to be wrong"""
    simpo_gamma: float = 0.5
    """For `simpo`: the margin"""

    @model_validator(mode="after")
    def _fit_the_loss(self) -> "DpoSettings":
        if self.dpo_label_smoothing and self.pref_loss != "sigmoid":
            raise ValueError("`dpo_label_smoothing` applies only to `pref_loss: sigmoid`: remove it")
        return self

    @classmethod
    def has_reference(cls, job: Mapping[str, object]) -> bool:
        return job.get("pref_loss") not in ("orpo", "simpo")


def pair_metrics(keys: DpoSettings, policy: Tensor, reference: Tensor, labels: Tensor) -> Tensor:
    """A row of `METRICS` for each pair, from summed log-probabilities and counts of labels, each `[pairs, 2]`."""
    labels, beta = labels.clamp(min=1), keys.pref_beta
    chosen_token_loss = -policy[:, 0] / labels[:, 0]
    if keys.pref_loss in ("ipo", "orpo", "simpo"):
        policy, reference = policy / labels, reference / labels
    gains = policy - reference
    lead = gains[:, 0] - gains[:, 1]
    match keys.pref_loss:
        case "sigmoid":
            doubt = keys.dpo_label_smoothing
            loss = -(1 - doubt) * F.logsigmoid(beta * lead) - doubt * F.logsigmoid(-beta * lead)
        case "hinge":
            loss = (1 - beta * lead).relu()
        case "ipo":
            loss = (lead - 1 / (2 * beta)).square()
        case "simpo":
            loss = -F.logsigmoid(beta * lead - keys.simpo_gamma)
        case "orpo":  # an answer that is certain would have infinite odds
            log_odds = policy - (-policy.clamp(max=-1e-12).expm1()).log()
            loss = chosen_token_loss - beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
    loss = loss + keys.pref_ftx * chosen_token_loss
    return torch.column_stack([loss, beta * gains, (lead > 0).to(lead.dtype), beta * lead, policy])


class PreferenceLoss:
    """The mean over the step's pairs.

    A token's weight in the gradient is known only once its pair is summed, so the head runs forward twice. That
    spares keeping any logits.
    """

    together = 2
    metrics: Sequence[str] = METRICS

    def __init__(self, examples: Sequence[Example], reference: Tensor, keys: DpoSettings) -> None:
        """`reference` is `[pairs, 2]`, and zero for a loss that has none."""
        self.examples, self._reference, self._keys = examples, reference, keys

    def criterion(self, micro_batch: Sequence[int], loss_scale: float, sums: Tensor) -> Criterion:
        examples = [self.examples[index] for index in micro_batch]
        labels, losses = Labels(examples), sums.new_zeros(len(examples))

        @cache
        def weights(context_group: Group) -> Tensor:
            """By example. All CP ranks then have the whole metrics, and each adds its part."""
            context_group.sum_in_place(losses)
            counts = to_device(torch.from_numpy(predicted_labels(examples)), sums.device)
            reference = to_device(self._reference.flatten()[list(micro_batch)], sums.device)
            policy = -losses.requires_grad_()
            by_pair = pair_metrics(self._keys, policy.view(-1, 2), reference.view(-1, 2), counts.view(-1, 2))
            metrics = by_pair.sum(0) / len(self._reference)
            sums.add_(metrics.detach(), alpha=1 / context_group.size)
            return torch.autograd.grad(metrics[0] * loss_scale, losses)[0].float()

        def gradient(final: Final) -> Tensor:
            (tokens, ids), counts = labels.among(final), to_device(torch.from_numpy(labels.counts(final)), sums.device)
            by_token = weights(final.context_group).repeat_interleave(counts, output_size=len(ids))
            return final.head.cross_entropy(final.hidden, Targets(tokens, ids, by_token), final.split)[1]

        def score(final: Final) -> Callable[[], Tensor]:
            losses.add_(labels.losses(final))
            return partial(gradient, final)

        return score


class Dpo(Objective[DpoSettings]):
    settings_class = DpoSettings
    head_forwards = 2
    uses_dropout = False

    def loss(self, examples: Sequence[Example], reference: Tensor) -> PreferenceLoss:
        return PreferenceLoss(examples, reference, self.settings)

    def evaluation(self, items: Examples, values: Tensor, labels: Tensor, reference: Tensor) -> dict[str, float]:
        means = pair_metrics(self.settings, values.view(-1, 2), reference, labels.view(-1, 2)).mean(0)
        return dict(zip(METRICS, means.tolist(), strict=True))
