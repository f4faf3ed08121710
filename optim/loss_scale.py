"""Dynamic loss scaling, with DeepSpeed's rule and defaults."""

from dataclasses import dataclass

from ..errors import UserError

INITIAL_SCALE = 2.0**16
GROWTH_WINDOW = 1000
HYSTERESIS = 2
FATAL_STREAK = 10


@dataclass
class LossScale:
    """Without `dynamic` the scale stays 1, and this only watches for divergence. Checkpoints keep the fields."""

    dynamic: bool
    value: float = INITIAL_SCALE
    clean_steps: int = 0
    allowance: int = HYSTERESIS
    failures_at_minimum: int = 0

    def __post_init__(self) -> None:
        if not self.dynamic:
            self.value = 1.0

    @property
    def diverging(self) -> bool:
        """The last step was not finite, and a smaller scale cannot help."""
        return self.failures_at_minimum > 0

    def update(self, overflow: bool) -> None:
        self.clean_steps = 0 if overflow else self.clean_steps + 1
        self.failures_at_minimum = self.failures_at_minimum + 1 if overflow and self.value == 1 else 0
        if self.failures_at_minimum == FATAL_STREAK:
            remedy = "Use bf16 if the GPUs have it, or lower" if self.dynamic else "Check the weights, or lower"
            raise UserError(f"The gradient was not finite for {FATAL_STREAK} steps in a row. {remedy} `learning_rate`.")
        if overflow and self.allowance > 1:
            self.allowance -= 1
        elif overflow:
            self.value = max(1.0, self.value / 2)
        elif self.dynamic and self.clean_steps % GROWTH_WINDOW == 0:
            self.value *= 2
            self.allowance = HYSTERESIS
