"""What the decoder computes, moves and keeps, counted from its shards.

A matmul is 2 FLOPs a weight a token, causal attention counts at half, and nothing is recomputed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..parallel.shards import Parameter
from ..parallel.tensor.linear import Linear
from ..parallel.tensor.quantised import QuantisedParameter
from .config.architecture import Architecture
from .layers.alibi import widened_head_size
from .shards import LayerShard, StageShard, fullest_shard
from .tuning import Tuning
from .vision.costs import TowerCosts
from .vision.media import Medium


@dataclass(frozen=True)
class TrainingFlops:
    """A matrix has one matmul forward, one for its input's gradient and, if it trains, one for its own."""

    per_token: int
    per_squared_length: int
    per_label: int  # only these reach the head
    tower: TowerCosts | None

    @classmethod
    def of(cls, architecture: Architecture, tuning: Tuning) -> "TrainingFlops":
        shard = fullest_shard(architecture, 1, tuning)
        assert shard.output is not None
        per_token = per_squared_length = 0
        for layer in shard.layers:
            backward = layer.index >= shard.frozen_layers
            per_token += sum(2 * (1 + backward + matrix.trains) * matrix.size for matrix in _matrices(layer))
            per_squared_length += (6 if backward else 2) * architecture.query_heads * architecture.head_size
        head = shard.output.head.weight
        tower = TowerCosts.of(architecture.vision, shard.tower) if architecture.vision and shard.tower else None
        return cls(per_token, per_squared_length, 2 * (2 + head.trains) * head.size, tower)

    def __call__(self, length: int, labels: int, media: Sequence[Medium] = ()) -> int:
        seeing = sum(medium.tokens * self.tower.flops(medium.step_tokens) for medium in media if self.tower)
        return (self.per_token + self.per_squared_length * length) * length + self.per_label * labels + seeing

    def of_length(self, length: int) -> int:
        """With every token labelled. Micro-batches are balanced by this."""
        return self(length, length)


class Work(NamedTuple):
    """One pass over some layers, on one rank."""

    weights: float = 0  # that each token is multiplied by
    attention: float = 0  # FLOPs, over the square of an example's length
    moved: float = 0  # values a token that the operations between the large matmuls read or write
    calls: float = 0  # operations that Python starts
    collectives: float = 0  # under TP, each of a hidden state a token
    dequantised: float = 0  # of the weights

    def plus(self, other: "Work", times: float = 1) -> "Work":
        return Work(*(own + times * its for own, its in zip(self, other, strict=True)))


class Size(NamedTuple):
    weights: float = 0
    trained: float = 0
    saved: float = 0  # values a token, from the forward pass to the backward pass
    cheap: float = 0  # of those, the results of the norms and the gate
    deferred: float = 0  # from the backward pass to weight gradients that come later
    quantised: float = 0  # of the weights
    quantised_bytes: float = 0

    def weight_bytes(self, value_bytes: int) -> float:
        return (self.weights - self.quantised) * value_bytes + self.quantised_bytes


class Costs(NamedTuple):
    forward: Work = Work()
    input_gradient: Work = Work()
    weight_gradient: Work = Work()
    cheap_recompute: Work = Work()
    again: Work = Work()  # what a layer that keeps only its input repeats
    size: Size = Size()


def total(parts: Sequence[Costs]) -> Costs:
    *passes, size = (map(sum, zip(*field, strict=True)) for field in zip(Costs(), *parts, strict=True))
    forward, input_gradient, weight_gradient, cheap_recompute, again = (Work(*sums) for sums in passes)
    return Costs(forward, input_gradient, weight_gradient, cheap_recompute, again, Size(*size))


def size_of(parameters: Sequence[Parameter]) -> Size:
    quantised = [parameter for parameter in parameters if isinstance(parameter, QuantisedParameter)]
    return Size(
        weights=sum(parameter.size for parameter in parameters),
        trained=sum(parameter.size for parameter in parameters if parameter.trains),
        quantised=sum(parameter.size for parameter in quantised),
        quantised_bytes=sum(parameter.stored_bytes for parameter in quantised),
    )


def layer_costs(shard: StageShard, layer: LayerShard, tp: int, widened: bool, chunked: bool) -> Costs:
    """`widened` is for ALiBi where its kernel cannot run, and `chunked` for an MLP that keeps only its input."""
    architecture, linears = shard.architecture, (layer.qkv, layer.attention_output, layer.gate_up, layer.down)
    share, mlp, qkv = architecture.hidden_size / tp, layer.down.weight.shape[1], layer.qkv.weight.shape[0]
    head_size = widened_head_size(architecture.head_size) if widened else architecture.head_size
    attention = 2 * len(shard.heads.query) * head_size
    weights = sum(matrix.size for matrix in _matrices(layer))
    moved = 8 * share + 2 * qkv + 3 * mlp  # two norms with their sums, the rotation and the gate
    adapted = [linear for linear in linears if linear.adapter]
    outputs, inputs = (sum(linear.weight.shape[axis] for linear in adapted) for axis in (0, 1))
    adapter_calls = sum(map(_adapter_calls, adapted))
    size = size_of(layer.parameters())
    calls = adapter_calls + len(linears) * bool(size.quantised)
    forward = Work(weights, attention, moved + inputs + outputs, 14 + calls, 4, size.quantised)
    if layer.index < shard.frozen_layers:
        return Costs(forward, size=size)

    input_gradient = Work(weights, 2.5 * attention, 1.5 * moved + inputs + outputs, 16 + calls, 4, size.quantised)
    trained = [matrix.size for matrix in _matrices(layer) if matrix.trains]
    regathered = layer.qkv.keeps_inputs + (layer.gate_up.keeps_inputs or chunked)  # of which only a share was kept
    weight_gradient = Work(sum(trained), 0, inputs + outputs, len(trained) + adapter_calls / 2, regathered)
    norms, gates = regathered - chunked, int(layer.down.keeps_inputs and not chunked)
    cheap = share * norms + mlp * gates
    cheap_recompute = Work(0, 0, 2 * share * norms + 3 * mlp * gates, norms + gates)
    gate_up, down = (size_of([linear.weight]) for linear in (layer.gate_up, layer.down))
    again = forward.plus(Work(down.weights, 0, 0, 1, 1, down.quantised), times=-1)
    if chunked:  # its backward pass repeats gate and up in any case
        repeated = Work(gate_up.weights, 0, 2 * share + 3 * mlp, 3, 0, gate_up.quantised)
        input_gradient, again = input_gradient.plus(repeated), again.plus(repeated._replace(collectives=1), times=-1)
    heads = len(shard.heads.query) + len(shard.heads.key_value)
    saved = 2 * share + (3 if layer.qk_norms else 2) * heads * head_size + 2 * mlp * (not chunked) + cheap
    if widened:  # the output again, cut back
        saved += layer.attention_output.weight.shape[1]
    deferred = sum(sum(linear.weight.shape) for linear in linears[: 2 if chunked else 4] if linear.keeps_inputs)
    size = size._replace(saved=saved, cheap=cheap, deferred=deferred)
    return Costs(forward, input_gradient, weight_gradient, cheap_recompute, again, size)


def _matrices(layer: LayerShard) -> list[Parameter]:
    return [parameter for parameter in layer.parameters() if len(parameter.shape) == 2]


def _adapter_calls(linear: Linear) -> int:
    assert linear.adapter is not None
    dropping = 3 * len(linear.adapter.down.pieces) if linear.adapter.dropout else 0
    return 2 + len(linear.adapter.branches) + dropping
