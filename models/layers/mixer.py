"""A token mixer with heads. Under context parallelism, each rank mixes all tokens for some of its TP rank's heads."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .block import Context, Inner, LinearBlock
from .costs import Conditions, Costs, Work


class HeadShare(NamedTuple):
    block: "Mixer"  # a copy that mixes only these heads
    inputs: Sequence[range]  # their columns, in the first linear layer's output
    outputs: range  # and in the last one's input

    @property
    def width(self) -> int:
        return sum(map(len, self.inputs)) + len(self.outputs)


@dataclass
class Mixer(LinearBlock):
    def __post_init__(self) -> None:
        self._shares = functools.cache(lambda ranks: [self.share(ranks, index) for index in range(ranks)])

    @abstractmethod
    def mix(self, features: Tensor, context: Context) -> Inner:
        """Like `inner`. Its features and their gradient are tensors."""

    @abstractmethod
    def share(self, ranks: int, index: int) -> HeadShare: ...

    @abstractmethod
    def mix_costs(self, conditions: Conditions) -> Costs:
        """Of all its heads."""

    @abstractmethod
    def mix_bytes(self, tokens: int, conditions: Conditions) -> float:
        """Like `temporary_bytes`, for all its heads."""

    def inner(self, features: Tensor, context: Context) -> Inner:
        cp = context.cp
        if cp.group.size == 1:
            return self.mix(features, context)
        shares = self._shares(cp.group.size)
        inputs, outputs = [share.inputs for share in shares], [[share.outputs] for share in shares]
        mixed, back_through_mix, _ = shares[cp.group.index].block.mix(cp.to_heads(features, inputs), context)
        assert isinstance(mixed, Tensor)

        def backward(output_grad: Tensor) -> Tensor:
            gradient = back_through_mix(cp.to_heads(output_grad, outputs))
            assert isinstance(gradient, Tensor)
            return cp.to_tokens(gradient, inputs, self.first.weight.shape[0])

        return Inner(cp.to_tokens(mixed, outputs, self.last.weight.shape[1]), backward)

    def inner_costs(self, conditions: Conditions) -> Costs:
        costs, cp, width = self.mix_costs(conditions), conditions.cp, self.last.weight.shape[1]
        if cp == 1:
            return costs
        growth, heads = self._growth(cp), max(len(share.outputs) for share in self._shares(cp)) / width
        sent = sum(share.width for share in self._shares(cp))
        exchange = Work(moved=4 * sent, calls=10 * cp, exchanges=2, exchanged=sent * (cp - 1) / cp)

        def shared(work: Work) -> Work:
            per_token = work._replace(moved=work.moved * growth, revisited=work.revisited * growth)
            return per_token._replace(attention=work.attention * heads).plus(exchange)

        # What comes back is no longer the mixer's own output, and would take another exchange to compute again.
        apart = width * (self.last.keeps_inputs and not (costs.size.cheap or self.last.takes_fp8))
        saved, carried = costs.size.saved * growth + apart, costs.size.carried * growth
        size = costs.size._replace(saved=saved, carried=carried, cheap=0, regained=0)
        return Costs(shared(costs.forward), shared(costs.input_gradient), size=size)

    def temporary_bytes(self, tokens: int, conditions: Conditions) -> float:
        return self.mix_bytes(tokens, conditions) * self._growth(conditions.cp)

    def _growth(self, cp: int) -> float:
        """The values of the fullest share over those of an even one, for uneven heads and for copies."""
        whole = self.first.weight.shape[0] + self.last.weight.shape[1]
        return max(share.width for share in self._shares(cp)) * cp / whole
