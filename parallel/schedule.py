"""A pipeline schedule is data: for each stage, the list of what it does in one step."""

from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    FORWARD = "F"
    BACKWARD = "B"  # input and weight gradients together
    INPUT_GRADIENT = "I"  # leaves the weight gradients for later
    WEIGHT_GRADIENT = "W"


class Action(NamedTuple):
    kind: Kind
    micro_batch: int


Schedule = list[list[Action]]


def micro_batches_in_flight(stage: int, stages: int, warmup: int) -> int:
    """How many forward passes a stage runs before its first backward pass."""
    return 1 + (1 + warmup) * (stages - 1 - stage)


def build_schedule(stages: int, micro_batches: int, warmup: int, defer_weight_gradients: bool) -> Schedule:
    """One forward, one backward, with `warmup` more micro-batches in flight for each link downstream.

    The extra ones keep a stage busy while transfers are under way. With `defer_weight_gradients`, stage s computes
    its weight gradients s micro-batches late, which fills the wait at the end of the step. A deferred micro-batch
    takes about the memory of one in flight, so no stage then holds more than the first does.
    """
    return [
        _stage_actions(
            micro_batches, micro_batches_in_flight(stage, stages, warmup), stage if defer_weight_gradients else 0
        )
        for stage in range(stages)
    ]


def forward_only(micro_batches: int) -> list[Action]:
    """For evaluation, and for a stage that no gradient reaches."""
    return [Action(Kind.FORWARD, index) for index in range(micro_batches)]


def _stage_actions(micro_batches: int, in_flight: int, lag: int) -> list[Action]:
    actions = forward_only(min(in_flight, micro_batches))
    for index in range(micro_batches):
        actions.append(Action(Kind.INPUT_GRADIENT if lag else Kind.BACKWARD, index))
        if 0 < lag <= index:
            actions.append(Action(Kind.WEIGHT_GRADIENT, index - lag))
        if index + in_flight < micro_batches:
            actions.append(Action(Kind.FORWARD, index + in_flight))
    return actions + [
        Action(Kind.WEIGHT_GRADIENT, index) for index in range(max(0, micro_batches - lag), micro_batches)
    ]
