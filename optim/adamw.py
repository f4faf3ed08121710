"""AdamW: by Shardline's kernel for the GPU or for offloaded state, and otherwise by torch's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.optim.adamw import adamw

from ..parallel.comm.control import Control
from ..parallel.device import fusing
from . import cpu_adamw
from .optimizer import Operands, Optimizer, Update, round_masters


@dataclass(frozen=True)
class AdamW(Optimizer):
    state = ("adam-mean", "adam-mean-square")

    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    weight_decay: float = 0.0  # for matrices; never for biases and norms
    own_cpu_kernel: bool = False

    def updater(self, operands: Sequence[Operands], matrices: bool, offloaded: bool) -> Update:
        own = self if matrices else replace(self, weight_decay=0.0)
        if offloaded and self.own_cpu_kernel:
            kernel = cpu_adamw.in_one_pass(operands)
        elif not offloaded and fusing():
            from ..gpu_kernels.adamw import TensorTable

            kernel = TensorTable([each.tensors for each in operands]).update
        else:
            return lambda *step: own._with_torch(operands, *step)
        return lambda *step: kernel(*own._coefficients(*step))

    def for_offload(self, control: Control) -> tuple["AdamW", list[str]]:
        """All ranks take the same kernel, as they must round their copies of a weight alike."""
        if reason := next(filter(None, control.gather(cpu_adamw.why_building_fails())), None):
            slower = "so torch's slower one runs. Install gcc, or set CC to a compiler with OpenMP"
            return self, [f"Warning: the kernel for the offloaded update cannot be built ({reason}), {slower}."]
        return replace(self, own_cpu_kernel=True), []

    def _coefficients(self, number: int, learning_rate: float, divisor: float) -> list[float]:
        """As Shardline's kernels take them."""
        return [
            1 / divisor,
            1 - self.adam_beta1,
            1 - self.adam_beta2,
            1 - learning_rate * self.weight_decay,
            learning_rate / (1 - self.adam_beta1**number),
            (1 - self.adam_beta2**number) ** -0.5,
            self.adam_epsilon,
        ]

    def _with_torch(self, operands: Sequence[Operands], number: int, learning_rate: float, divisor: float) -> None:
        masters, grads, means, mean_squares, _ = map(list, zip(*(each.tensors for each in operands), strict=True))
        adamw(
            *(masters, grads, means, mean_squares, []),
            list(masters[0].new_full((len(operands),), number - 1).unbind()),
            fused=True,
            grad_scale=masters[0].new_full((), divisor),
            amsgrad=False,
            beta1=self.adam_beta1,
            beta2=self.adam_beta2,
            lr=learning_rate,
            weight_decay=self.weight_decay,
            eps=self.adam_epsilon,
            maximize=False,
        )
        round_masters(operands)
