"""The loss that evens out the experts' loads.

It is `experts * sum(share of tokens * mean probability)`, for each example and layer by itself. It is then averaged
over layers and, by their lengths, over the step's examples. So no layout or regrouping changes it.

An example's counts are summed over the CP ranks and over its segments, which share one tensor of them. That is whole
before the first of them goes backward.
"""

import torch
from torch import Tensor

from ....parallel.device import to_device
from ....parallel.partition import shifted
from ...micro_batch import MicroBatch
from ..block import Context


def add_loss(logits: Tensor, choices: Tensor, context: Context) -> None:
    """Each TP rank has a copy of the router, and adds its part."""
    if not (context.balance and context.balance.coefficient):
        return
    (examples, factors), experts = _examples(context, logits.shape[1]), logits.shape[1]
    probabilities, places = logits[: len(examples)].softmax(1), examples[:, None] * experts + choices[: len(examples)]
    new = torch.zeros(len(factors), experts, dtype=torch.int32, device=logits.device)
    new.view(-1).index_add_(0, places.flatten(), new.new_ones(places.numel()))
    context.cp.group.sum_in_place(new)
    counts, earlier = context.before.values or (torch.zeros_like(new), logits.new_zeros(experts))
    context.after.values = counts.add_(new), earlier + probabilities.sum(0)
    own = probabilities.mul_((counts * factors)[examples]).sum(dtype=torch.float64)
    for_earlier = (earlier * new * factors).sum(dtype=torch.float64)  # those segments did not know these counts
    context.balance.sums[0].add_(own + for_earlier, alpha=1 / context.split.group.size)


def add_gradient(logits_grad: Tensor, logits: Tensor, context: Context) -> None:
    if (balance := context.balance) and balance.coefficient:
        examples, factors = _examples(context, logits.shape[1])
        probabilities, slopes = logits[: len(examples)].softmax(1), (context.after.values[0] * factors)[examples]
        slopes -= (slopes * probabilities).sum(1, keepdim=True)
        weight = balance.coefficient * balance.loss_scale / context.split.group.size
        logits_grad[: len(examples)].add_(slopes.mul_(probabilities), alpha=weight)


def _examples(context: Context, experts: int) -> tuple[Tensor, Tensor]:
    """That of each of this CP rank's tokens, and each example's factor on a count times a probability."""
    assert context.balance is not None
    own = shifted(context.cp.own, -context.cp.tokens.start)
    factor = experts / (context.balance.tokens * len(context.balance.layers))

    def make(batch: MicroBatch) -> tuple[Tensor, Tensor]:
        examples = torch.repeat_interleave(torch.tensor(batch.examples.lengths))[own.start : own.stop]
        factors = factor / torch.tensor(batch.examples.whole_lengths)[:, None]
        return to_device(examples, batch.ids.device), to_device(factors, batch.ids.device)

    return context.once((__name__, experts), make)
