"""The learning rate of every update, from transformers' own schedules."""

import math

import torch

from ..errors import UserError
from .settings import Settings


def count_of(steps_or_share: float, total_steps: int) -> int:
    """A value below 1 is a share of all steps."""
    return math.ceil(steps_or_share * total_steps) if steps_or_share < 1 else int(steps_or_share)


def learning_rates(settings: Settings, total_steps: int) -> list[float]:
    from transformers.optimization import get_scheduler

    warmup = count_of(settings.warmup_steps, total_steps) or math.ceil(settings.warmup_ratio * total_steps)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=settings.learning_rate)
    options = dict(settings.lr_scheduler_kwargs)
    try:
        scheduler = get_scheduler(settings.lr_scheduler_type, optimizer, warmup, total_steps, options)
        if not isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            raise ValueError("it follows an evaluation loss")
        return [settings.learning_rate * scheduler.lr_lambdas[0](update) for update in range(total_steps)]
    except (ValueError, TypeError, ArithmeticError) as error:
        raise UserError(
            f"lr_scheduler_type `{settings.lr_scheduler_type}` with lr_scheduler_kwargs {options} cannot be used: "
            f"{error}. Common choices are cosine, linear and constant_with_warmup."
        ) from None
