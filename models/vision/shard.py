"""The tower's parameters. Every TP rank of the first stage has a copy of all of them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ...parallel.shards import Parameter, Piece
from ...parallel.tensor.low_rank import LowRank
from ..config.vision import PROJECTOR, Vision, tower_shapes
from ..lora import adapter_for
from ..tuning import Tuning


@dataclass(frozen=True)
class TowerShard:
    tensors: Mapping[str, Parameter]
    adapters: Mapping[str, LowRank]  # by module

    def parameters(self) -> list[Parameter]:
        adapters = (matrix for adapter in self.adapters.values() for matrix in (adapter.down, adapter.up))
        return [*self.tensors.values(), *adapters]

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.tensors.values())).data.dtype

    @functools.cached_property
    def trains(self) -> bool:
        return any(parameter.trains for parameter in self.parameters())

    @functools.cached_property
    def blocks_train(self) -> bool:
        """Or anything else before the projector."""
        return any(each.trains and not each.pieces[0].name.startswith(PROJECTOR) for each in self.parameters())


def shard_tower(vision: Vision, tuning: Tuning) -> TowerShard:
    tensors = {name: Parameter((Piece.of(name, shape),)) for name, shape in tower_shapes(vision).items()}
    adapters = {
        name.removesuffix(".weight"): adapter
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2 and (adapter := adapter_for(tensor, tuning.lora))
    }
    return TowerShard(tensors, adapters)
