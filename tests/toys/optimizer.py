"""A toy optimizer: SGD with momentum, which has one value of state a weight."""

from dataclasses import dataclass

from shardline.optim.optimizer import Optimizer, round_masters
from shardline.optim.registry import OPTIMIZERS


@dataclass(frozen=True)
class Momentum(Optimizer):
    state = ("momentum",)

    adam_beta1: float
    weight_decay: float

    def updater(self, operands, decayed, offloaded):
        def update(number, learning_rate, divisor):
            for master, grad, (momentum,), _ in operands:
                momentum.mul_(self.adam_beta1).add_(grad / divisor + master * self.weight_decay * decayed)
                master.sub_(momentum, alpha=learning_rate)
            round_masters(operands)

        return update


OPTIMIZERS["momentum"] = Momentum
