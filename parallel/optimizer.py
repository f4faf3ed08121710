"""AdamW with fp32 master weights, each DP rank keeping the state of its own rows (ZeRO-1)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from .buckets import Bucket, Slab, gather_weights
from .group import Group
from .kernels import fused, fuses, to_device


@dataclass(frozen=True)
class AdamSettings:
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0  # for matrices; never for biases and norms


@dataclass(frozen=True)
class SlabState:
    slab: Slab
    master: Tensor  # in fp32 training, the weights themselves
    mean: Tensor
    mean_square: Tensor

    @property
    def rounded(self) -> Tensor | None:
        """The weights, where they are a half-precision copy of the master."""
        return None if self.slab.data.dtype == torch.float32 else self.slab.data

    def round(self) -> None:
        if self.rounded is not None:
            self.rounded.copy_(self.master)


class ShardedAdamW:
    def __init__(
        self, owned: Sequence[Slab], buckets: Sequence[Bucket], replicas: Group, settings: AdamSettings
    ) -> None:
        self._buckets, self._replicas, self._settings = buckets, replicas, settings
        self.states = [_initial_state(slab) for slab in owned]
        self.updates = 0

    def publish_masters(self) -> None:
        """Makes the weights of all replicas from masters that were just loaded."""
        for state in self.states:
            state.round()
        self._share_weights()

    def step(self, learning_rate: float, gradient_divisor: float) -> None:
        """The divisor undoes the loss scale and clips, inside the update's own pass."""
        self.updates += 1
        for dimensions, weight_decay in ((2, self._settings.weight_decay), (1, 0.0)):
            if states := [state for state in self.states if state.master.ndim == dimensions]:
                update = _update_in_one_pass if fuses(states[0].master) else _update_with_torch
                settings = replace(self._settings, weight_decay=weight_decay)
                update(states, settings, self.updates, learning_rate, gradient_divisor)
        self._share_weights()

    def _share_weights(self) -> None:
        for bucket in self._buckets:
            gather_weights(bucket, self._replicas)


def _initial_state(slab: Slab) -> SlabState:
    data = slab.data
    master = data if data.dtype == torch.float32 else torch.empty_like(data, dtype=torch.float32)
    return SlabState(slab, master, torch.zeros_like(master), torch.zeros_like(master))


def _update_with_torch(
    states: Sequence[SlabState], settings: AdamSettings, number: int, learning_rate: float, divisor: float
) -> None:
    first = states[0].master
    adamw(
        [state.master for state in states],
        [state.slab.grad for state in states],
        [state.mean for state in states],
        [state.mean_square for state in states],
        [],
        [first.new_full((), number - 1) for _ in states],
        fused=True,
        grad_scale=first.new_full((), divisor),
        amsgrad=False,
        beta1=settings.beta1,
        beta2=settings.beta2,
        lr=learning_rate,
        weight_decay=settings.weight_decay,
        eps=settings.epsilon,
        maximize=False,
    )
    for state in states:
        state.round()


def _update_in_one_pass(
    states: Sequence[SlabState], settings: AdamSettings, number: int, learning_rate: float, divisor: float
) -> None:
    """The same update with a quarter less memory traffic: torch's writes the gradient back, and does not round."""
    # In a tensor, because compiled code would be built again for each new Python number.
    numbers = [
        1 / divisor,
        1 - settings.beta1,
        1 - settings.beta2,
        1 - learning_rate * settings.weight_decay,
        learning_rate / (1 - settings.beta1**number),
        (1 - settings.beta2**number) ** -0.5,
        settings.epsilon,
    ]
    coefficients = to_device(torch.tensor(numbers, dtype=torch.float32), states[0].master.device)
    for state in states:
        tensors = [state.master, state.slab.grad, state.mean, state.mean_square, state.rounded]
        # Flat, so that one kernel serves all shapes; detached, so that it is not tied to the tensor that it views.
        flat = [tensor.view(-1).detach() for tensor in tensors if tensor is not None]
        _adamw_kernel(coefficients, *flat)


@fused
def _adamw_kernel(
    coefficients: Tensor, master: Tensor, grad: Tensor, mean: Tensor, mean_square: Tensor, rounded: Tensor | None = None
) -> None:
    unscale, mean_rate, square_rate, decay, step_size, root_correction, epsilon = coefficients.unbind()
    grad = grad * unscale
    mean.lerp_(grad, mean_rate)
    mean_square.lerp_(grad.square(), square_rate)
    master.copy_(master * decay - step_size * mean / (mean_square.sqrt() * root_correction + epsilon))
    if rounded is not None:
        rounded.copy_(master)
