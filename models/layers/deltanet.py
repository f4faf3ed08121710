"""Gated DeltaNet, the linear attention of Qwen3.5. TP ranks hold whole key heads, each with its value heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from pydantic import BaseModel
from torch import Tensor

from ...parallel.device import to_device
from ...parallel.partition import partition, scaled
from ...parallel.shards import Parameter
from ..config.decoder import DecoderConfig, require
from ..config.sizes import ConvolutionWidth, Heads, HeadSize
from ..micro_batch import MicroBatch
from .block import BlockKind, Context, Inner, LinearBlock
from .convolution import convolve, convolve_backward
from .costs import Conditions, Costs, Size, Work, total
from .delta_rule import CHUNK, HeadSizes, Inputs, Rule, delta_rule, has_kernel
from .pointwise import gate_heads, gate_heads_backward
from .tensors import BlockTensors, Projection, as_stored

MODULE = "linear_attn"
L2_EPSILON = 1e-6

# The rule in plain torch.
TORCH_CALLS = 80
TORCH_SCAN_COST = 20  # of a step from chunk to chunk, over the kernel's
TORCH_TEMPORARY_BYTES = 140  # for each value of the output


class _Keys(BaseModel):
    linear_num_key_heads: Heads = 16
    linear_num_value_heads: Heads = 32
    linear_key_head_dim: HeadSize = 128
    linear_value_head_dim: HeadSize = 128
    linear_conv_kernel_dim: ConvolutionWidth = 4


@dataclass(frozen=True)
class DeltaNet(BlockKind):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution_width: int
    grouped_projections: bool  # two tensors hold them all, in groups of rows by key head

    @classmethod
    def read(cls, config: DecoderConfig, layer: int) -> "DeltaNet":
        require(config.family.hybrid, "this model_type has no `linear_attention` layers")
        keys = _Keys.model_validate(config.keys.model_extra)
        heads = keys.linear_num_key_heads, keys.linear_num_value_heads
        require(heads[1] % heads[0] == 0, "linear_num_key_heads must divide linear_num_value_heads")
        sizes = keys.linear_key_head_dim, keys.linear_value_head_dim, keys.linear_conv_kernel_dim
        return cls(*heads, *sizes, config.family.grouped_deltanet)

    @property
    def max_tensor_ranks(self) -> int:
        return self.key_heads

    def shard(self, tensors: BlockTensors) -> "DeltaNetBlock":
        key_heads = partition(self.key_heads, tensors.tp, tensors.tensor_index)
        heads = scaled(key_heads, self.value_heads // self.key_heads)
        keys = (self.key_heads * self.key_size, scaled(key_heads, self.key_size))
        values = (self.value_heads * self.value_size, scaled(heads, self.value_size))
        qkv = as_stored([(f"{MODULE}.in_proj_qkv", *part) for part in (keys, keys, values)])
        # Every rank has all rows of b and a. Its own few would give the matmul a width that fast kernels refuse.
        controls = [(f"{MODULE}.in_proj_{name}", self.value_heads, range(self.value_heads)) for name in "ba"]
        projections = [*qkv, (f"{MODULE}.in_proj_z", *values), *controls]

        norm = tensors.norm(tensors.names.attention_norm, tensors.hidden_size)
        first = tensors.column_of_rows(self._grouped(key_heads) if self.grouped_projections else projections, False)
        taps_shape = (qkv[0][1], 1, self.convolution_width)
        taps = tensors.plain(f"{MODULE}.conv1d.weight", taps_shape, *(rows for *_, rows in qkv))
        log_rates, step_bias = (
            tensors.plain(f"{MODULE}.{name}", (self.value_heads,), heads) for name in ("A_log", "dt_bias")
        )
        log_rates.initial, log_rates.decayed_vector = _initial_log_rates, True  # both as in transformers
        head_norm = tensors.plain(f"{MODULE}.norm.weight", (self.value_size,))
        last = tensors.row(f"{MODULE}.out_proj", *values, bias=False)
        sizes = HeadSizes(len(key_heads), len(heads), self.key_size, self.value_size)
        return DeltaNetBlock(tensors, norm, first, last, self, sizes, heads, taps, log_rates, step_bias, head_norm)

    def _grouped(self, key_heads: range) -> list[Projection]:
        """The rows of all Q, K, V, Z, b and a, in that order."""
        per_key = self.value_heads // self.key_heads

        def runs(name: str, sizes: Sequence[int], groups: range) -> list[Projection]:
            height = sum(sizes)
            return [
                (f"{MODULE}.in_proj_{name}", self.key_heads * height, range(at * height + start, at * height + stop))
                for start, stop in pairwise(accumulate(sizes, initial=0))
                for at in groups
            ]

        qkvz = runs("qkvz", [self.key_size] * 2 + [per_key * self.value_size] * 2, key_heads)
        return qkvz + runs("ba", [per_key] * 2, range(self.key_heads))


@dataclass
class DeltaNetBlock(LinearBlock):
    kind: DeltaNet
    sizes: HeadSizes  # this rank's
    heads: range  # of values
    taps: Parameter
    log_rates: Parameter
    step_bias: Parameter
    head_norm: Parameter  # it multiplies by its weight, whatever the family's other norms do

    def inner(self, features: Tensor, context: Context) -> Inner:
        (places, rule), (qkv, gates, controls) = context.once(self.kind, self._shared), self._parts(features)
        convolution = (qkv, self.taps.data, places, self.sizes.key_heads, self.sizes.key_size, L2_EPSILON)
        output, back_through_rule = rule(
            Inputs(convolve(*convolution), controls, self.log_rates.data, self.step_bias.data)
        )
        gating = (output, gates, self.head_norm.data, self.norm.epsilon)

        def backward(output_grad: Tensor) -> Tensor:
            features_grad = torch.empty_like(features)
            features_grad[:, -2 * self.kind.value_heads :] = 0  # the other ranks' controls
            qkv_grad, gates_grad, controls_grad = self._parts(features_grad)
            output_grad, norm_grad = gate_heads_backward(*gating, output_grad, gates_grad)
            mixed_grad, own_controls_grad, log_rates_grad, step_bias_grad = back_through_rule(output_grad)
            controls_grad.copy_(own_controls_grad)
            assert norm_grad is not None
            self.head_norm.add_gradient(norm_grad)
            self.step_bias.add_gradient(step_bias_grad)
            self.log_rates.add_gradient(log_rates_grad)
            self.taps.add_gradient(convolve_backward(*convolution, mixed_grad, qkv_grad))
            return features_grad

        return Inner(gate_heads(*gating), backward, lambda: gate_heads(*gating))

    def inner_costs(self, conditions: Conditions) -> Costs:
        channels, width = self.taps.shape[0], self.last.weight.shape[1]
        tables = 2 * CHUNK * self.sizes.heads  # what the kernels work out for each pair of a chunk's tokens
        scan = channels + tables + width  # the values that a pass of the rule reads or writes
        # Forward, the convolution moves its channels twice and the rule makes two passes. Backward, they take three
        # and five, and the states and their gradients are written and read.
        forward = Work(moved=2 * (channels + scan), calls=5, scanned=1 / CHUNK)
        backward = Work(moved=3 * channels + 5 * scan + 4 * self._state_values, calls=19, scanned=2 / CHUNK)
        if not self._has_kernel(conditions):  # it runs forward again, and each chunk takes several operations
            forward, tables = forward._replace(calls=TORCH_CALLS, scanned=TORCH_SCAN_COST / CHUNK), 0
            backward = Work().plus(forward, 3)
        size = Size(saved=self.first.weight.shape[0] + channels + width + tables)
        return total([Costs(forward, backward, size=size), self.gate_costs(conditions)])

    def temporary_bytes(self, tokens: int, conditions: Conditions) -> float:
        width = self.last.weight.shape[1]
        if not self._has_kernel(conditions):
            return tokens * width * TORCH_TEMPORARY_BYTES
        gradients = self.tensors.hidden_size + self.first.weight.shape[0] + self.taps.shape[0] + 2 * width
        return tokens * (gradients + width + 2 * self._state_values) * conditions.value_bytes

    @property
    def _state_values(self) -> float:
        """For a token, where one state is stored for each chunk."""
        return self.last.weight.shape[1] * self.sizes.key_size / CHUNK

    def _has_kernel(self, conditions: Conditions) -> bool:
        value_bytes, fused, generation, *_ = conditions
        return generation is None or (fused and has_kernel(generation, value_bytes, self.sizes))

    def _shared(self, batch: MicroBatch) -> tuple[Tensor, Rule]:
        """Each token's place in its example, and the rule for those examples."""
        lengths, taps = batch.examples.lengths, self.taps.data
        places = torch.cat([torch.arange(length, dtype=torch.int32) for length in lengths])
        return to_device(places, taps.device), delta_rule(self.sizes, lengths, taps.dtype, taps.device)

    def _parts(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the convolution takes, the output's gates by head, and this rank's `[tokens, b and a, heads]`."""
        widths = [self.taps.shape[0], self.last.weight.shape[1], 2 * self.kind.value_heads]
        qkv, gates, controls = features.split(widths, 1)
        own = controls.unflatten(1, (2, -1))[..., self.heads.start : self.heads.stop]
        # `unflatten` would give a single token another stride, for which kernels would be built anew.
        size = self.kind.value_size
        return qkv, gates.as_strided((len(gates), len(self.heads), size), (gates.stride(0), size, 1)), own


def _initial_log_rates(draws: Tensor) -> Tensor:
    return (0.01 + 15.99 * draws).log()
