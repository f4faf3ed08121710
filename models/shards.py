"""Which pieces of the decoder each rank holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..parallel.partition import partition_aligned
from ..parallel.shards import Coordinate, Holders, Parameter, Piece, find_holders
from ..parallel.tensor.vocabulary import NormalisedHead, VocabularyEmbedding, VocabularyHead
from .architecture import Architecture
from .layers.block import Block, BlockKind
from .layers.costs import Conditions, Costs, size_of, total
from .layers.tensors import BlockTensors
from .tuning import FULL, Tuning
from .vision.shard import TowerShard, shard_tower


class LayerShard(NamedTuple):
    mixer: Block
    feed_forward: Block

    def parameters(self) -> list[Parameter]:
        return [*self.mixer.tensors.parameters, *self.feed_forward.tensors.parameters]

    def costs(self, conditions: Conditions, has_backward: bool) -> Costs:
        mixer = self.mixer.costs(conditions)  # to run again, it must give its update
        costs = total([mixer._replace(again=mixer.forward), self.feed_forward.costs(conditions)])
        return costs if has_backward else Costs(costs.forward, size=size_of(self.parameters()))


@dataclass(frozen=True)
class OutputShard:
    norm: Parameter
    head: VocabularyHead


@dataclass(frozen=True)
class StageShard:
    architecture: Architecture
    embedding: VocabularyEmbedding | None
    layers: tuple[LayerShard, ...]
    output: OutputShard | None
    tower: TowerShard | None
    frozen_layers: int = 0  # the first so many need no backward pass, as nothing trains in or before them

    def parameters(self) -> list[Parameter]:
        """In the order of their first use."""
        found = self.tower.parameters() if self.tower else []
        found += [self.embedding.weight] if self.embedding else []
        found += [parameter for layer in self.layers for parameter in layer.parameters()]
        found += [self.output.norm, self.output.head.weight] if self.output else []
        return list(dict.fromkeys(found))

    @property
    def trains(self) -> bool:
        return any(parameter.trains for parameter in self.parameters())

    def layer_costs(self, conditions: Conditions) -> list[Costs]:
        return [layer.costs(conditions, index >= self.frozen_layers) for index, layer in enumerate(self.layers)]


def shard_model(
    architecture: Architecture, layers_per_stage: Sequence[int], tp: int, tuning: Tuning = FULL
) -> dict[Coordinate, StageShard]:
    """Describes every rank's shard. Nothing is allocated."""
    shards = {}
    trained_before = False
    for stage in range(len(layers_per_stage)):
        for coordinate in (Coordinate(stage, index) for index in range(tp)):
            shard = _tuned_shard(architecture, layers_per_stage, tp, coordinate, tuning)
            shards[coordinate] = replace(shard, frozen_layers=0) if trained_before else shard
        trained_before |= shard.trains
    return shards


def fullest_shard(architecture: Architecture, tp: int, tuning: Tuning) -> StageShard:
    """The whole model as one stage, on the TP rank with the most heads."""

    def mixer_size(index: int) -> int:
        mixer = _block(architecture, architecture.layer_kinds[0].mixer, 0, tp, index, FULL)
        return sum(parameter.size for parameter in mixer.tensors.parameters)

    return _tuned_shard(architecture, [architecture.layers], tp, Coordinate(0, max(range(tp), key=mixer_size)), tuning)


def piece_holders(shards: dict[Coordinate, StageShard]) -> Holders:
    return find_holders({coordinate: shard.parameters() for coordinate, shard in shards.items()})


def tensor_shapes(architecture: Architecture, tuning: Tuning = FULL) -> dict[str, tuple[int, ...]]:
    """Every whole tensor of the model, and of its adapter. A tied head is not one."""
    pieces = piece_holders(shard_model(architecture, [architecture.layers], 1, tuning))
    return {piece.name: piece.whole_shape for piece in pieces}


def trained_shapes(architecture: Architecture, tuning: Tuning) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, shape in tensor_shapes(architecture, tuning).items() if tuning.trains(name)}


def parameter_count(architecture: Architecture, tuning: Tuning = FULL) -> int:
    """Of those that train."""
    return sum(map(math.prod, trained_shapes(architecture, tuning).values()))


def _tuned_shard(
    architecture: Architecture, layers_per_stage: Sequence[int], tp: int, coordinate: Coordinate, tuning: Tuning
) -> StageShard:
    """As if nothing trained before its stage."""
    architecture = replace(architecture, tied=False) if tuning.unties else architecture
    shard = _stage_shard(architecture, layers_per_stage, tp, coordinate, tuning)
    for parameter in shard.parameters():
        parameter.frozen = frozenset(piece for piece in parameter.pieces if not tuning.trains(piece.name))
    return replace(shard, frozen_layers=_frozen_layers(shard))


def _frozen_layers(shard: StageShard) -> int:
    if (shard.embedding and shard.embedding.weight.trains) or (shard.tower and shard.tower.trains):
        return 0
    training = [any(parameter.trains for parameter in layer.parameters()) for layer in shard.layers]
    return [*training, True].index(True)


def _stage_shard(
    architecture: Architecture, layers_per_stage: Sequence[int], tp: int, coordinate: Coordinate, tuning: Tuning
) -> StageShard:
    names, hidden = architecture.names, architecture.hidden_size
    rows = partition_aligned(architecture.vocabulary_size, tp, coordinate.tensor_index)

    def vocabulary_matrix(module: str) -> Parameter:
        return Parameter((Piece.of(f"{module}.weight", (architecture.vocabulary_size, hidden), rows),))

    embedding = output = None
    if coordinate.stage == 0:
        embedding = VocabularyEmbedding(vocabulary_matrix(names.embedding), architecture.padding_id)
    if coordinate.stage == len(layers_per_stage) - 1:
        if architecture.tied and embedding:
            head = embedding.weight
            head.gradients_per_micro_batch = 2
        else:
            head = vocabulary_matrix(names.embedding if architecture.tied else names.head)
        head_class = NormalisedHead if architecture.normalised_head else VocabularyHead
        output = OutputShard(Parameter((Piece.of(f"{names.final_norm}.weight", (hidden,)),)), head_class(head))
    first = sum(layers_per_stage[: coordinate.stage])
    layers = tuple(
        LayerShard(*(_block(architecture, kind, index, tp, coordinate.tensor_index, tuning) for kind in kinds))
        for index, kinds in enumerate(
            architecture.layer_kinds[first : first + layers_per_stage[coordinate.stage]], first
        )
    )
    tower = shard_tower(architecture.vision, tuning) if architecture.vision and coordinate.stage == 0 else None
    return StageShard(architecture, embedding, layers, output, tower)


def _block(
    architecture: Architecture, kind: BlockKind, layer: int, tp: int, tensor_index: int, tuning: Tuning
) -> Block:
    hidden, epsilon = architecture.hidden_size, architecture.norm_epsilon
    return kind.shard(BlockTensors(architecture.names, layer, hidden, epsilon, tp, tensor_index, tuning))
