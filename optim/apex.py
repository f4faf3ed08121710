"""AdamW by NVIDIA apex's FusedAdam. It works on the engine's own moments, so checkpoints are the same without it."""

import importlib.util
from collections.abc import Sequence

import torch

from ..errors import UserError
from ..parallel.comm.control import Control
from .adamw import AdamW
from .optimizer import Operands, Update, round_masters

REMEDY = (
    "Set `optim: adamw_torch`, which takes the same steps faster. Or build apex on every node, with the CUDA toolkit "
    "that torch was built for: `git clone https://github.com/NVIDIA/apex && APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip "
    "install --no-build-isolation ./apex`. Do not `pip install apex`: that is an unrelated web toolkit."
)


class ApexAdamW(AdamW):
    def check(self, on_gpu: bool) -> None:
        needs = "`optim: adamw_apex_fused` needs NVIDIA's apex"
        if importlib.util.find_spec("amp_C") is None:  # looked for first, so that no other `apex` is imported
            raise UserError(f"{needs} with its CUDA extensions, which are not installed. {REMEDY}")
        try:
            importlib.import_module("amp_C")
            importlib.import_module("apex.optimizers")
        except ImportError as error:
            raise UserError(f"{needs}, which fails to load, as after a change of torch: {error}. {REMEDY}") from None
        if not on_gpu:
            raise UserError(f"{needs}, which runs only on a GPU, and this job uses none. Set `optim: adamw_torch`.")

    def for_offload(self, control: Control) -> tuple[AdamW, list[str]]:
        optimizer, notices = AdamW(**vars(self)).for_offload(control)
        return optimizer, ["The offloaded update runs on the CPU, so apex is not used.", *notices]

    def updater(self, operands: Sequence[Operands], matrices: bool, offloaded: bool) -> Update:
        from apex.optimizers import FusedAdam

        masters, grads = [each.master.detach() for each in operands], [each.grad for each in operands]
        betas, decay = (self.adam_beta1, self.adam_beta2), self.weight_decay * matrices
        optimizer = FusedAdam(masters, betas=betas, eps=self.adam_epsilon, weight_decay=decay)
        for master, each in zip(masters, operands, strict=True):
            master.grad = each.grad
            optimizer.state[master] = dict(zip(("exp_avg", "exp_avg_sq"), each.state, strict=True))

        def update(number: int, learning_rate: float, divisor: float) -> None:
            if divisor != 1:
                torch._foreach_div_(grads, divisor)
            optimizer.param_groups[0].update(lr=learning_rate, step=number - 1)
            optimizer.step()
            round_masters(operands)

        return update
