"""Three ways to take the same AdamW step: Shardline's kernel, torch's, and NVIDIA apex's."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ..errors import UserError
from ..parallel.data.buckets import Slab
from ..parallel.device import fusing

Update = Callable[[int, float, float], None]  # its number from 1, the learning rate, and the gradient's divisor

APEX_REMEDY = (
    "Set `optim: adamw_torch`, which takes the same steps faster. Or build apex on every node, with the CUDA toolkit "
    "that torch was built for: `git clone https://github.com/NVIDIA/apex && APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip "
    "install --no-build-isolation ./apex`. Do not `pip install apex`: that is an unrelated web toolkit."
)


@dataclass(frozen=True)
class AdamSettings:
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0  # for matrices; never for biases and norms
    apex: bool = False
    own_cpu_kernel: bool = False  # for offloaded state, if every rank can build it


class Operands(NamedTuple):
    master: Tensor
    grad: Tensor
    mean: Tensor
    mean_square: Tensor
    weights: Tensor


@dataclass(frozen=True)
class SlabState:
    slab: Slab
    master: Tensor  # in fp32 training on one device, the weights themselves
    mean: Tensor
    mean_square: Tensor

    @property
    def operands(self) -> Operands:
        return Operands(self.master, self.slab.grad, self.mean, self.mean_square, self.slab.data)


def by_decay(states: Sequence[SlabState], settings: AdamSettings) -> list[tuple[list[Operands], AdamSettings]]:
    """The matrices and the vectors, if there are any, each with their settings."""
    matrices = [state.operands for state in states if state.master.ndim > 1]
    vectors = [state.operands for state in states if state.master.ndim == 1]
    return [group for group in ((matrices, settings), (vectors, replace(settings, weight_decay=0.0))) if group[0]]


def updater(states: Sequence[Operands], settings: AdamSettings) -> Update:
    return (_with_apex if settings.apex else _in_one_pass if fusing() else with_torch)(states, settings)


def coefficients(settings: AdamSettings, number: int, learning_rate: float, divisor: float) -> list[float]:
    """As Shardline's kernels take them."""
    return [
        1 / divisor,
        1 - settings.beta1,
        1 - settings.beta2,
        1 - learning_rate * settings.weight_decay,
        learning_rate / (1 - settings.beta1**number),
        (1 - settings.beta2**number) ** -0.5,
        settings.epsilon,
    ]


def round_masters(states: Sequence[Operands]) -> None:
    if states and states[0].weights.data_ptr() != states[0].master.data_ptr():
        torch._foreach_copy_([state.weights for state in states], [state.master for state in states])


def check_apex(on_gpu: bool) -> None:
    needs = "`optim: adamw_apex_fused` needs NVIDIA's apex"
    if importlib.util.find_spec("amp_C") is None:  # looked for first, so that no other `apex` is imported
        raise UserError(f"{needs} with its CUDA extensions, which are not installed. {APEX_REMEDY}")
    try:
        importlib.import_module("amp_C")
        importlib.import_module("apex.optimizers")
    except ImportError as error:
        raise UserError(f"{needs}, which fails to load, as after a change of torch: {error}. {APEX_REMEDY}") from None
    if not on_gpu:
        raise UserError(f"{needs}, which runs only on a GPU, and this job uses none. Set `optim: adamw_torch`.")


def _in_one_pass(states: Sequence[Operands], settings: AdamSettings) -> Update:
    from ..gpu_kernels.adamw import TensorTable

    table = TensorTable(states)
    return lambda *step: table.update(*coefficients(settings, *step))


def with_torch(states: Sequence[Operands], settings: AdamSettings) -> Update:
    def update(number: int, learning_rate: float, divisor: float) -> None:
        first = states[0].master
        adamw(
            [state.master for state in states],
            [state.grad for state in states],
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
        round_masters(states)

    return update


def _with_apex(states: Sequence[Operands], settings: AdamSettings) -> Update:
    """It works on the engine's own moments, so checkpoints are the same with it and without."""
    from apex.optimizers import FusedAdam

    masters, grads = [state.master.detach() for state in states], [state.grad for state in states]
    betas = (settings.beta1, settings.beta2)
    optimizer = FusedAdam(masters, betas=betas, eps=settings.epsilon, weight_decay=settings.weight_decay)
    for master, grad, state in zip(masters, grads, states, strict=True):
        master.grad = grad
        optimizer.state[master] = {"exp_avg": state.mean, "exp_avg_sq": state.mean_square}

    def update(number: int, learning_rate: float, divisor: float) -> None:
        if divisor != 1:
            torch._foreach_div_(grads, divisor)
        optimizer.param_groups[0].update(lr=learning_rate, step=number - 1)
        optimizer.step()
        round_masters(states)

    return update
