"""Which pieces of the decoder each rank holds. This is the only code that knows how projections are fused."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..parallel.partition import Heads, partition_aligned, partition_heads, scaled
from ..parallel.shards import Coordinate, Holders, Parameter, Piece, find_holders
from ..parallel.tensor.linear import ColumnLinear, RowLinear
from ..parallel.tensor.low_rank import LowRank
from ..parallel.tensor.quantised import QuantisedParameter
from ..parallel.tensor.vocabulary import NormalisedHead, VocabularyEmbedding, VocabularyHead
from .config.architecture import Architecture
from .config.vision import PROJECTOR, Vision, tower_shapes
from .lora import adapter_for
from .tuning import FULL, Tuning

_Rows = tuple[str, int, range]  # a module, its number of rows, and those that a rank holds


@dataclass(frozen=True)
class LayerShard:
    index: int
    attention_norm: Parameter
    qkv: ColumnLinear
    qk_norms: tuple[Parameter, ...]  # the query's and the key's, or none
    attention_output: RowLinear
    mlp_norm: Parameter
    gate_up: ColumnLinear
    down: RowLinear

    def parameters(self) -> list[Parameter]:
        attention = [self.attention_norm, *self.qkv.parameters(), *self.qk_norms, *self.attention_output.parameters()]
        return [*attention, self.mlp_norm, *self.gate_up.parameters(), *self.down.parameters()]


@dataclass(frozen=True)
class OutputShard:
    norm: Parameter
    head: VocabularyHead


@dataclass(frozen=True)
class TowerShard:
    """Every TP rank of the first stage has a copy of all of it."""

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


@dataclass(frozen=True)
class StageShard:
    architecture: Architecture
    heads: Heads  # of every layer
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
    heads = [partition_heads(architecture.query_heads, architecture.key_value_heads, tp, index) for index in range(tp)]
    fullest = max(range(tp), key=lambda index: len(heads[index].query))
    return _tuned_shard(architecture, [architecture.layers], tp, Coordinate(0, fullest), tuning)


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
        output = OutputShard(_vector(f"{names.final_norm}.weight", hidden), head_class(head))
    first = sum(layers_per_stage[: coordinate.stage])
    indices = range(first, first + layers_per_stage[coordinate.stage])
    heads = partition_heads(architecture.query_heads, architecture.key_value_heads, tp, coordinate.tensor_index)
    mlp_columns = partition_aligned(architecture.mlp_size, tp, coordinate.tensor_index)
    layers = tuple(_layer_shard(architecture, index, heads, mlp_columns, tuning) for index in indices)
    tower = _tower_shard(architecture.vision, tuning) if architecture.vision and coordinate.stage == 0 else None
    return StageShard(architecture, heads, embedding, layers, output, tower)


def _tower_shard(vision: Vision, tuning: Tuning) -> TowerShard:
    tensors = {name: Parameter((Piece.of(name, shape),)) for name, shape in tower_shapes(vision).items()}
    adapters = {
        name.removesuffix(".weight"): adapter
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2 and (adapter := adapter_for(tensor, tuning.lora))
    }
    return TowerShard(tensors, adapters)


def _layer_shard(
    architecture: Architecture, index: int, heads: Heads, mlp_columns: range, tuning: Tuning
) -> LayerShard:
    names, hidden, head_size = architecture.names, architecture.hidden_size, architecture.head_size
    prefix = names.layer_prefix.format(index=index)
    matrix, lora = QuantisedParameter if tuning.quantisation else Parameter, tuning.lora

    def column(projections: Sequence[_Rows], bias: bool) -> ColumnLinear:
        parts = _as_stored(projections)
        weights = tuple(Piece.of(f"{prefix}{module}.weight", (size, hidden), rows) for module, size, rows in parts)
        biases = tuple(Piece.of(f"{prefix}{module}.bias", (size,), rows) for module, size, rows in parts)
        weight = matrix(weights)
        return ColumnLinear(weight, Parameter(biases) if bias else None, adapter_for(weight, lora))

    def row(module: str, size: int, columns: range, bias: bool) -> RowLinear:
        weight = matrix((Piece.of(f"{prefix}{module}.weight", (hidden, size), columns=columns),))
        return RowLinear(weight, _vector(f"{prefix}{module}.bias", hidden) if bias else None, adapter_for(weight, lora))

    def norm(module: str, size: int) -> Parameter:
        return _vector(f"{prefix}{module}.weight", size)

    queries = (architecture.query_heads * head_size, scaled(heads.query, head_size))
    keys = (architecture.key_value_heads * head_size, scaled(heads.key_value, head_size))
    mlp = (architecture.mlp_size, mlp_columns)
    return LayerShard(
        index=index,
        attention_norm=norm(names.attention_norm, hidden),
        qkv=column([(names.query, *queries), (names.key, *keys), (names.value, *keys)], architecture.qkv_bias),
        qk_norms=(norm(names.query_norm, head_size), norm(names.key_norm, head_size)) if architecture.qk_norm else (),
        attention_output=row(names.attention_output, *queries, architecture.output_bias),
        mlp_norm=norm(names.mlp_norm, hidden),
        gate_up=column([(names.gate, *mlp), (names.up, *mlp)], architecture.mlp_bias),
        down=row(names.down, *mlp, architecture.mlp_bias),
    )


def _as_stored(projections: Sequence[_Rows]) -> list[_Rows]:
    """Projections of one name lie below each other in one tensor."""
    heights: Counter[str] = Counter()
    placed = []
    for module, size, rows in projections:
        placed.append((module, range(heights[module] + rows.start, heights[module] + rows.stop)))
        heights[module] += size
    return [(module, heights[module], rows) for module, rows in placed]


def _vector(name: str, size: int) -> Parameter:
    return Parameter((Piece.of(name, (size,)),))
