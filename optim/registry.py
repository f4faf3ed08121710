"""The optimizers, by the job's `optim`."""

from .adamw import AdamW, ApexAdamW
from .optimizer import Optimizer

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adamw_torch": AdamW,
    "adamw_torch_fused": AdamW,
    "adamw_apex_fused": ApexAdamW,
}
