"""A pipeline schedule is data: for each stage, the list of what it does in one step."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple


class Pass(Enum):
    FORWARD = "F"
    BACKWARD = "B"  # input and weight gradients together
    INPUT_GRADIENT = "I"  # leaves the weight gradients for later
    WEIGHT_GRADIENT = "W"


class Action(NamedTuple):
    kind: Pass
    micro_batch: int


Schedule = list[list[Action]]


def micro_batches_in_flight(warmups: Sequence[int]) -> list[int]:
    """By stage: how many forward passes it runs before its first backward pass."""
    return [1 + sum(1 + warmup for warmup in warmups[stage:]) for stage in range(len(warmups) + 1)]


def build_schedule(micro_batches: int, warmups: Sequence[int], lags: Sequence[int], frozen_stages: int = 0) -> Schedule:
    """One forward, one backward, with `warmups[s]` more micro-batches in flight before the link after stage s.

    The extra ones keep a stage busy while transfers are under way. Stage s computes its weight gradients `lags[s]`
    micro-batches late, so its gradients leave sooner and it has work for the wait at the end of the step.
    """
    return [
        forward_only(micro_batches) if stage < frozen_stages else _stage_actions(micro_batches, in_flight, lag)
        for stage, (in_flight, lag) in enumerate(zip(micro_batches_in_flight(warmups), lags, strict=True))
    ]


def forward_only(micro_batches: int) -> list[Action]:
    """For evaluation, and for a stage that no gradient reaches."""
    return [Action(Pass.FORWARD, index) for index in range(micro_batches)]


def _stage_actions(micro_batches: int, in_flight: int, lag: int) -> list[Action]:
    actions = forward_only(min(in_flight, micro_batches))
    for index in range(micro_batches):
        actions.append(Action(Pass.INPUT_GRADIENT if lag else Pass.BACKWARD, index))
        if 0 < lag <= index:
            actions.append(Action(Pass.WEIGHT_GRADIENT, index - lag))
        if index + in_flight < micro_batches:
            actions.append(Action(Pass.FORWARD, index + in_flight))
    left = range(max(0, micro_batches - lag), micro_batches)
    return actions + [Action(Pass.WEIGHT_GRADIENT, index) for index in left]
