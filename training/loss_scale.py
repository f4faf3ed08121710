"""Dynamic loss scaling, with DeepSpeed's rule and defaults."""

from dataclasses import dataclass, field

from ..errors import UserError

INITIAL_SCALE = 2.0**16
GROWTH_WINDOW = 1000
HYSTERESIS = 2
FATAL_STREAK = 10


@dataclass
class LossScale:
    """Without `dynamic` the scale stays 1, and this only watches for a run that has diverged."""

    dynamic: bool
    value: float = field(init=False)
    _clean_steps: int = 0
    _allowance: int = HYSTERESIS
    _failures_at_minimum: int = 0

    def __post_init__(self) -> None:
        self.value = INITIAL_SCALE if self.dynamic else 1.0

    @property
    def diverging(self) -> bool:
        """The last step was not finite, and a smaller scale cannot help."""
        return self._failures_at_minimum > 0

    def update(self, overflow: bool) -> None:
        self._clean_steps = 0 if overflow else self._clean_steps + 1
        self._failures_at_minimum = self._failures_at_minimum + 1 if overflow and self.value == 1 else 0
        if self._failures_at_minimum == FATAL_STREAK:
            remedy = "Use bf16 if the GPUs have it, or lower" if self.dynamic else "Check the weights, or lower"
            raise UserError(f"The gradient was not finite for {FATAL_STREAK} steps in a row. {remedy} `learning_rate`.")
        if overflow and self._allowance > 1:
            self._allowance -= 1
        elif overflow:
            self.value = max(1.0, self.value / 2)
        elif self.dynamic and self._clean_steps % GROWTH_WINDOW == 0:
            self.value *= 2
            self._allowance = HYSTERESIS
