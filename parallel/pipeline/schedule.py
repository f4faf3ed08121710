"""A pipeline schedule is data: for each stage, the list of what it does in one step.

A micro-batch may be cut into segments. Each then flows like a micro-batch, and has a number of its own. They go
backward last to first, as a segment needs the gradients of those that attend to it.
"""

from collections.abc import Sequence
from enum import Enum
from itertools import accumulate, pairwise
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
    """By stage: how many forward passes it runs before its first backward pass, if no micro-batch is cut."""
    return [1 + sum(1 + warmup for warmup in warmups[stage:]) for stage in range(len(warmups) + 1)]


def build_schedule(
    segments: Sequence[int], warmups: Sequence[int], lags: Sequence[int], frozen_stages: int = 0
) -> Schedule:
    """One forward, one backward, with `warmups[s]` more micro-batches in flight before the link after stage s.

    The extra ones keep a stage busy while transfers are under way. Stage s computes its weight gradients `lags[s]`
    micro-batches late, so its gradients leave sooner and it has work for the wait at the end of the step.
    `segments` says how many each micro-batch has.
    """
    order = backward_order(segments)
    return [
        forward_only(len(order)) if stage < frozen_stages else _stage_actions(order, in_flight, lag)
        for stage, (in_flight, lag) in enumerate(zip(micro_batches_in_flight(warmups), lags, strict=True))
    ]


def forward_only(micro_batches: int) -> list[Action]:
    """For evaluation, and for a stage that no gradient reaches."""
    return [Action(Pass.FORWARD, index) for index in range(micro_batches)]


def backward_order(segments: Sequence[int]) -> list[tuple[int, int]]:
    """Each backward pass, and how many forward passes the last stage runs before it.

    It runs as far ahead as any micro-batch still to come will need. To gain that lead later would leave a bubble.
    """
    leads = list(accumulate(reversed(segments), max, initial=0))[-2::-1]
    return [
        (first + end - 1 - turn, max(end, turn + lead))
        for (first, end), lead in zip(pairwise(accumulate(segments, initial=0)), leads, strict=True)
        for turn in range(first, end)
    ]


def _stage_actions(order: Sequence[tuple[int, int]], in_flight: int, lag: int) -> list[Action]:
    actions, begun = list[Action](), 0
    for turn, (index, needed) in enumerate(order):
        while begun < min(len(order), needed + in_flight - 1):
            actions.append(Action(Pass.FORWARD, begun))
            begun += 1
        actions.append(Action(Pass.INPUT_GRADIENT if lag else Pass.BACKWARD, index))
        if 0 < lag <= turn:
            actions.append(Action(Pass.WEIGHT_GRADIENT, order[turn - lag][0]))
    return actions + [Action(Pass.WEIGHT_GRADIENT, index) for index, _ in order[max(0, len(order) - lag) :]]
