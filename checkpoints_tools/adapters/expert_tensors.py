"""How PEFT names and shapes what an adapter has for routed experts, whose stacks it reaches by `target_parameters`.

It wraps the experts' module once for each stack, and gate and up first. A has the experts' rows below each other, as
here. B is `[out, rank x experts]`, with the experts in turns.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...errors import UserError
from ...models.architecture import Architecture
from ...models.config.families import EXPERTS, EXPERTS_DOWN, EXPERTS_GATE_UP
from ...models.shards import stacked_tensors, tensor_shapes
from ...models.tuning import DOWN, UP

WRAPPED = ".base_layer"
GATE_UP_PATTERN = r".*\.gate_up_proj"  # as PEFT writes it in `rank_pattern` and `alpha_pattern`


def is_only_gate_up(patterns: Collection[str]) -> bool:
    """By its usual spellings, so that no pattern from a file is run."""
    spellings = r"(\.\*(\\?\.)?)?((mlp\\?\.)?experts\\?\.)?gate_up_proj"
    return len(patterns) == 1 and all(re.fullmatch(spellings, pattern) for pattern in patterns)


def own_names(shapes: Mapping[str, tuple[int, ...]], architecture: Architecture, folder: Path) -> dict[str, str]:
    """For those of a file's tensors that have another here. The shapes tell which stack a pair adapts."""
    stacks, names = stacked_tensors(architecture), dict[str, str]()
    whole = tensor_shapes(architecture) if stacks else {}
    for gate_up in (name for name in stacks if name.endswith(EXPERTS_GATE_UP)):
        prefix, sides = gate_up.removesuffix(EXPERTS_GATE_UP), (whole[gate_up][0] // stacks[gate_up], whole[gate_up][1])
        down_sides = (sides[1], sides[0] // 2)
        for wrapper in (prefix + EXPERTS + WRAPPED, prefix + EXPERTS):
            found = (*shapes.get(wrapper + UP, ())[:1], *shapes.get(wrapper + DOWN, ())[1:])
            if found[::-1] in (sides, down_sides) and found not in (sides, down_sides):
                raise UserError(
                    f"{folder} has the experts' A and B the other way round, as PEFT 0.18 wrote them. Merge it with "
                    "that version, and give the merged model."
                )
            stack = gate_up if found == sides or wrapper.endswith(WRAPPED) else prefix + EXPERTS_DOWN
            names |= {wrapper + factor: stack + factor for factor in (DOWN, UP)}
    return names


def by_expert(name: str, stored: Tensor, stacks: Mapping[str, int]) -> Tensor:
    """A view of a file's tensor as `[experts, rows, columns]`, if it belongs to a stack and can be one."""
    if stored.ndim == 2 and (experts := stacks.get(name.removesuffix(DOWN).removesuffix(UP))):
        if name.endswith(UP) and stored.shape[1] % experts == 0:
            return torch.unflatten(stored, 1, (-1, experts)).permute(2, 0, 1)
        if name.endswith(DOWN) and len(stored) % experts == 0:
            return torch.unflatten(stored, 0, (experts, -1))
    return stored


def rearrange_for_peft(tensors: dict[str, Tensor], architecture: Architecture) -> None:
    """In place, as an adapter for experts can have several GB."""
    for stack, experts in stacked_tensors(architecture).items():
        if stack in tensors:  # it trains whole
            tensors[stack] = tensors[stack].unflatten(0, (experts, -1))
        if stack + UP in tensors:
            wrapper = stack.rpartition(".")[0]
            is_wrapped = stack.endswith(EXPERTS_GATE_UP) and f"{wrapper}.down_proj{UP}" in tensors
            wrapper += WRAPPED * is_wrapped
            tensors[wrapper + DOWN] = tensors.pop(stack + DOWN)
            tensors[wrapper + UP] = tensors.pop(stack + UP).unflatten(0, (experts, -1)).permute(1, 2, 0).flatten(1)
