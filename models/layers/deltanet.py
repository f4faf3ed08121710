"""Gated DeltaNet, the linear attention of Qwen3.5. TP ranks hold whole key heads, each with its value heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from ...parallel.device import to_device
from ...parallel.partition import partition, scaled, shifted
from ...parallel.shards import Parameter
from ..config.decoder import DecoderConfig, require
from ..config.sizes import ConvolutionWidth, Heads, HeadSize
from ..micro_batch import MicroBatch
from .block import BlockKind, Context, Inner
from .convolution import convolve_across_cuts
from .costs import Conditions, Costs, Size, Work, total
from .delta_rule import CHUNK, HeadSizes, Inputs, Rule, delta_rule, has_kernel
from .mixer import HeadShare, Mixer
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

    @property
    def takes_segments(self) -> bool:
        return True

    def max_context_ranks(self, tp: int) -> int:
        return self.key_heads // tp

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


class _Rows(NamedTuple):
    """Those of a parameter that a CP rank uses. The others get their gradient from the other ranks."""

    parameter: Parameter
    runs: Sequence[range]

    @property
    def data(self) -> Tensor:
        return torch.cat([self.parameter.data[run.start : run.stop] for run in self.runs])

    def add_gradient(self, gradient: Tensor) -> None:
        whole = gradient.new_zeros(self.parameter.shape)
        for run, part in zip(self.runs, torch.split(gradient, list(map(len, self.runs))), strict=True):
            whole[run.start : run.stop] = part
        self.parameter.add_gradient(whole)


@dataclass
class DeltaNetBlock(Mixer):
    kind: DeltaNet
    sizes: HeadSizes  # this rank's
    heads: range  # of values
    taps: Parameter
    log_rates: Parameter
    step_bias: Parameter
    head_norm: Parameter  # it multiplies by its weight, whatever the family's other norms do
    rows: tuple[_Rows, ...] = ()  # in a CP rank's copy, its part of the first three

    def mix(self, features: Tensor, context: Context) -> Inner:
        (places, rule), (qkv, gates, controls) = context.once(self.kind, self._shared), self._parts(features)
        sizes, before, after = self.sizes, context.before, context.after
        taps, log_rates, step_bias = self.rows or (self.taps, self.log_rates, self.step_bias)
        # The convolution's last inputs and the rule's state cross a cut. Whole examples have neither.
        tail, state = before.values or (None, None)
        if context.batch.examples.segment and state is None:
            tail = qkv.new_empty(0, qkv.shape[1])
            state = qkv.new_zeros(sizes.heads, sizes.key_size, sizes.value_size, dtype=torch.float32)
        settings = (taps.data, places, sizes.key_heads, sizes.key_size, L2_EPSILON)
        mixed, tail, back_through_convolution = convolve_across_cuts(qkv, tail, settings)
        output, state, back_through_rule = rule(Inputs(mixed, controls, log_rates.data, step_bias.data, state))
        after.values = () if tail is None or state is None else (tail, state)
        gating = (output, gates, self.head_norm.data, self.norm.epsilon)

        def backward(output_grad: Tensor) -> Tensor:
            features_grad = torch.empty_like(features)
            features_grad[:, -2 * self.kind.value_heads :] = 0  # the other ranks' controls
            qkv_grad, gates_grad, controls_grad = self._parts(features_grad)
            output_grad, norm_grad = gate_heads_backward(*gating, output_grad, gates_grad)
            tail_grad, state_grad = after.gradients or (None, None if state is None else torch.zeros_like(state))
            mixed_grad, own_controls_grad, log_rates_grad, step_bias_grad, *of_state = back_through_rule(
                output_grad, state_grad
            )
            taps_grad, *of_tail = back_through_convolution(mixed_grad, tail_grad, qkv_grad)
            before.gradients = (*of_tail, *of_state)
            controls_grad.copy_(own_controls_grad)
            assert norm_grad is not None
            self.head_norm.add_gradient(norm_grad)
            step_bias.add_gradient(step_bias_grad)
            log_rates.add_gradient(log_rates_grad)
            taps.add_gradient(taps_grad)
            return features_grad

        return Inner(gate_heads(*gating), backward, lambda: gate_heads(*gating))

    def share(self, ranks: int, index: int) -> HeadShare:
        key_heads = partition(self.sizes.key_heads, ranks, index)
        heads = scaled(key_heads, self.sizes.heads // self.sizes.key_heads)
        keys, values = scaled(key_heads, self.sizes.key_size), scaled(heads, self.sizes.value_size)
        *starts, end = accumulate([*self.sizes.widths, self.last.weight.shape[1]], initial=0)
        *qkv, gates = map(shifted, (keys, keys, values, values), starts)
        rows = _Rows(self.taps, qkv), _Rows(self.log_rates, [heads]), _Rows(self.step_bias, [heads])
        sizes = self.sizes._replace(key_heads=len(key_heads), heads=len(heads))
        block = replace(self, sizes=sizes, heads=shifted(heads, self.heads.start), rows=rows)
        return HeadShare(block, [*qkv, gates, range(end, self.first.weight.shape[0])], values)

    def mix_costs(self, conditions: Conditions) -> Costs:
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
        if conditions.cut_rows:  # the convolution's inputs are joined to the last ones before the cut
            forward, backward = (
                forward.plus(Work(moved=2 * channels, calls=12)),
                backward.plus(Work(moved=6 * channels, calls=20)),
            )
        size = Size(saved=self.first.weight.shape[0] + channels + width + tables)
        return total([Costs(forward, backward, size=size), self.gate_costs(conditions)])

    def mix_bytes(self, tokens: int, conditions: Conditions) -> float:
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
        """The place of each of the convolution's inputs in its example, and the rule for those examples."""
        lengths, segment, taps = batch.examples.lengths, batch.examples.segment, self.taps.data
        tail = min(segment.positions.start, self.kind.convolution_width - 1) if segment else 0
        places = torch.cat([torch.arange(tail + length, dtype=torch.int32) for length in lengths])
        return to_device(places, taps.device), delta_rule(self.sizes, lengths, taps.dtype, taps.device, bool(segment))

    def _parts(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the convolution takes, the output's gates by head, and this rank's `[tokens, b and a, heads]`."""
        widths = [sum(self.sizes.widths), self.sizes.widths[2], 2 * self.kind.value_heads]
        qkv, gates, controls = features.split(widths, 1)
        own = controls.unflatten(1, (2, -1))[..., self.heads.start : self.heads.stop]
        # `unflatten` would give a single token another stride, for which kernels would be built anew.
        size = self.kind.value_size
        return qkv, gates.as_strided((len(gates), len(self.heads), size), (gates.stride(0), size, 1)), own


def _initial_log_rates(draws: Tensor) -> Tensor:
    return (0.01 + 15.99 * draws).log()
