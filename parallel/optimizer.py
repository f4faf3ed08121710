"""AdamW with fp32 master weights, each DP rank keeping the state of its own rows (ZeRO-1)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from .buckets import Bucket, Slab, gather_weights
from .group import Group
from .kernels import fused, fuses, to_device
from .timeline import Activity, Timeline

# Below this a kernel's launch takes longer than its work, and torch's update takes many tensors at once.
OWN_KERNEL_ELEMENTS = 2**20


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


class ShardedAdamW:
    def __init__(
        self,
        owned: Sequence[Slab],
        buckets: Sequence[Bucket],
        replicas: Group,
        settings: AdamSettings,
        timeline: Timeline,
    ) -> None:
        self._timeline = timeline
        self._buckets, self._replicas, self._settings = buckets, replicas, settings
        self.states = [_initial_state(slab) for slab in owned]
        self.updates = 0

    def publish_masters(self) -> None:
        """Makes the weights of all replicas from masters that were just loaded."""
        _round(self.states)
        self._share_weights()

    def step(self, learning_rate: float, gradient_divisor: float) -> None:
        """The divisor undoes the loss scale and clips, inside the update's own pass."""
        self.updates += 1
        groups: defaultdict[tuple[bool, bool], list[SlabState]] = defaultdict(list)
        for state in self.states:
            master = state.master
            groups[master.ndim == 2, fuses(master) and master.numel() >= OWN_KERNEL_ELEMENTS].append(state)
        for (decays, one_by_one), states in groups.items():
            settings = self._settings if decays else replace(self._settings, weight_decay=0.0)
            update = _update_in_one_pass if one_by_one else _update_with_torch
            update(states, settings, self.updates, learning_rate, gradient_divisor)
        self._share_weights()

    def _share_weights(self) -> None:
        for bucket in self._buckets:
            self._timeline.switch_to(Activity.GRADIENT_SYNC)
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
        list(first.new_full((len(states),), number - 1).unbind()),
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
    _round(states)


def _round(states: Sequence[SlabState]) -> None:
    if states and states[0].rounded is not None:
        torch._foreach_copy_([state.slab.data for state in states], [state.master for state in states])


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
