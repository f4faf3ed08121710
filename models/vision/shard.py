"""The tower's parameters, and their costs. Every TP rank of the first stage has a copy of all of them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ...parallel.shards import Parameter, Piece
from ...parallel.tensor.low_rank import LowRank
from ..config.vision import COLOURS, DEEP_MERGERS, POSITION_TABLE, PROJECTOR, Vision, is_linear, tower_shapes
from ..tuning import Tuning, adapter_for

# Values that a block's unfused operations read or write, for each of a patch's hidden values and of its MLP's.
HIDDEN_TRAFFIC, MLP_TRAFFIC = 62, 7
RMS_NORM_TRAFFIC = 32  # more than for a fused LayerNorm
MERGERS = (PROJECTOR, DEEP_MERGERS)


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
        """Or anything else before the mergers."""
        return any(each.trains and not each.pieces[0].name.startswith(MERGERS) for each in self.parameters())


def shard_tower(vision: Vision, tuning: Tuning) -> TowerShard:
    tensors = {name: Parameter((Piece.of(name, shape),)) for name, shape in tower_shapes(vision).items()}
    adapters = {
        name.removesuffix(".weight"): adapter
        for name, tensor in tensors.items()
        if is_linear(name, tensor.shape) and (adapter := adapter_for(tensor, tuning.lora))
    }
    return TowerShard(tensors, adapters)


@dataclass(frozen=True)
class TowerCosts:
    """What it computes, moves and keeps for one token of a medium, which is several patches."""

    vision: Vision
    block_weights: int  # that a token is multiplied by
    merger_weights: int  # the projector's, and DeepStack's
    trains: bool
    blocks_train: bool

    @classmethod
    def of(cls, vision: Vision, shard: TowerShard) -> "TowerCosts":
        matrices = {each.pieces[0].name: each.size for each in shard.parameters() if len(each.shape) > 1}
        matrices.pop(POSITION_TABLE, None)  # it is only looked up
        mergers = sum(size for name, size in matrices.items() if name.startswith(MERGERS))
        blocks = (sum(matrices.values()) - mergers) * vision.patches_per_token
        return cls(vision, blocks, mergers, shard.trains, shard.blocks_train)

    def attention_flops(self, frame_tokens: float) -> float:
        """Forward, in a frame of so many tokens."""
        vision = self.vision
        seen = vision.depth * frame_tokens
        if vision.window_size:
            whole = sum(index in (vision.fullatt_block_indexes or ()) for index in range(vision.depth))
            window = min(frame_tokens, (vision.window_size // vision.token_side) ** 2)
            seen = whole * frame_tokens + (vision.depth - whole) * window
        return 4 * vision.hidden_size * vision.patches_per_token**2 * seen

    def flops(self, frame_tokens: int) -> int:
        """Of training, with nothing recomputed."""
        blocks = 2 * self.block_weights + round(self.attention_flops(frame_tokens))
        return blocks * (3 if self.blocks_train else 1) + 2 * self.merger_weights * (3 if self.trains else 1)

    @property
    def moved(self) -> int:
        """Values, forward."""
        vision = self.vision
        hidden = (HIDDEN_TRAFFIC + RMS_NORM_TRAFFIC * (not vision.generation.norm_bias)) * vision.hidden_size
        return vision.depth * vision.patches_per_token * (hidden + MLP_TRAFFIC * vision.intermediate_size)

    @property
    def pixels(self) -> int:
        return COLOURS * self.vision.temporal_patch_size * self.vision.token_side**2

    @property
    def saved(self) -> int:
        """Values, until the backward pass: each block's input, and all of the mergers'."""
        vision = self.vision
        merged = vision.patches_per_token * vision.hidden_size
        blocks = (vision.depth + 1 + 4 * (not vision.generation.norm_bias)) * merged + self.pixels
        mergers = (1 + vision.deep_levels) * (3 * merged + vision.out_hidden_size)
        return mergers * self.trains + blocks * self.blocks_train

    @property
    def working(self) -> int:
        """Values, within one block."""
        vision = self.vision
        patch = (6 * vision.hidden_size + 3 * vision.intermediate_size) * (2.5 if self.blocks_train else 1)
        return round(vision.patches_per_token * patch)
