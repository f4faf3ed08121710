"""Softmax attention with grouped KV heads, RoPE or ALiBi, and perhaps an output gate. TP ranks hold whole heads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ....parallel.device import to_device
from ....parallel.partition import Heads, partition_heads, scaled, shifted
from ...config.decoder import DecoderConfig, require
from ...config.rope import Rope
from ...micro_batch import MicroBatch
from ..block import BlockKind, Context, Inner
from ..costs import Conditions, Costs, Size, Work, total
from ..mixer import HeadShare, Mixer
from ..norm import Norm
from ..pointwise import gate_heads, gate_heads_backward, rotate, rotate_backward
from ..tensors import BlockTensors
from .alibi import alibi_attention, alibi_slopes, has_kernel, widened_head_size
from .cudnn_rows import shortest_row
from .earlier_keys import with_earlier_keys
from .sdpa import attend

BACKWARD_VALUES = 6  # for each of the query's: two gradients, a sum in fp32, and those of ungrouped KV heads


@dataclass(frozen=True)
class Attention(BlockKind):
    query_heads: int
    key_value_heads: int
    head_size: int
    rope: Rope | None  # None for ALiBi
    mrope_section: tuple[int, ...]  # the frequencies that time, row and column each turn
    interleaved_mrope: bool
    window: int | None  # how many keys a query sees, itself included; None for all
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    gated: bool  # each head's rows of the query's projection are followed by those of its gate

    @classmethod
    def read(cls, config: DecoderConfig, layer: int) -> "Attention":
        keys, family, heads = config.keys, config.family, config.keys.num_attention_heads
        groups, size = keys.num_key_value_heads or heads, keys.head_dim or keys.hidden_size // heads
        sections = config.vision.mrope_section if config.vision else ()
        slides = config.is_on(family.sliding_window) and config.layer_types[layer] == "sliding_attention"
        window = keys.sliding_window if slides else None
        require(heads % groups == 0, "num_key_value_heads must divide num_attention_heads")
        turned, interleaved = config.rope.turned(size) if config.rope else size, family.interleaved_mrope
        require(size > 0 and size % 2 == 0, "the size of a head must be even")
        require(turned > 0 and turned % 2 == 0, "partial_rotary_factor must give an even number of a head's channels")
        require(window is None or 0 < window < 2**63, "sliding_window must be a number of tokens")
        require(
            interleaved or not sections or 2 * sum(sections) == size,
            "mrope_section must add up to half the size of a head",
        )
        biases = config.is_on(family.qkv_bias), config.is_on(family.output_bias)
        positions = config.rope, sections, interleaved
        return cls(heads, groups, size, *positions, window, *biases, qk_norm=family.qk_norm, gated=family.hybrid)

    @property
    def max_tensor_ranks(self) -> int:
        return self.query_heads

    @property
    def takes_segments(self) -> bool:
        return True

    def max_context_ranks(self, tp: int) -> int:
        return min(len(partition_heads(self.query_heads, self.key_value_heads, tp, index).query) for index in range(tp))

    def shard(self, tensors: BlockTensors) -> "AttentionBlock":
        names, size = tensors.names, self.head_size
        heads = partition_heads(self.query_heads, self.key_value_heads, tensors.tp, tensors.tensor_index)
        rows = size * (1 + self.gated)
        queries = (self.query_heads * rows, scaled(heads.query, rows))
        keys = (self.key_value_heads * size, scaled(heads.key_value, size))
        norm = tensors.norm(names.attention_norm, tensors.hidden_size)
        qkv = tensors.column([(names.query, *queries), (names.key, *keys), (names.value, *keys)], self.qkv_bias)
        qk_norms = [tensors.norm(module, size) for module in (names.query_norm, names.key_norm) if self.qk_norm]
        output = tensors.row(
            names.attention_output, self.query_heads * size, scaled(heads.query, size), self.output_bias
        )
        return AttentionBlock(tensors, norm, qkv, output, self, heads, qk_norms)


@dataclass
class AttentionBlock(Mixer):
    kind: Attention
    heads: Heads
    qk_norms: list[Norm]  # the query's and the key's, or none

    def mix(self, features: Tensor, context: Context) -> Inner:
        kind, query_heads, examples = self.kind, len(self.heads.query), context.batch.examples
        if kind.rope is None:
            return context.once(kind, self._alibi)(features, context)
        qkv = features.view(features.shape[0], -1, kind.head_size)
        key_heads, norms = len(self.heads.key_value), [norm.gain for norm in self.qk_norms]
        settings = (norms, self.norm.epsilon, *context.once((kind.rope, kind.head_size), self._cos_and_sin))
        rotated = rotate(qkv, query_heads, key_heads, *settings)
        inputs = (rotated[:, :query_heads], rotated[:, query_heads:], qkv[:, -key_heads:])
        output, back_through_attention = with_earlier_keys(
            partial(attend, examples=examples, window=kind.window), inputs, context
        )
        gates = slice(1, 2 * query_heads, 2)

        def gated() -> Tensor:
            return gate_heads(output, qkv[:, gates], None, 0.0)

        def backward(output_grad: Tensor) -> Tensor:
            qkv_grad = torch.empty_like(qkv)
            if kind.gated:
                output_grad, _ = gate_heads_backward(output, qkv[:, gates], None, 0.0, output_grad, qkv_grad[:, gates])
            norm_grads = rotate_backward(qkv, back_through_attention(output_grad), qkv_grad, *settings)
            for norm, gradient in zip(self.qk_norms, norm_grads, strict=True):
                norm.weight.add_gradient(gradient)
            return qkv_grad.flatten(1)

        return Inner(gated(), backward, gated) if kind.gated else Inner(output.flatten(1), backward)

    def share(self, ranks: int, index: int) -> HeadShare:
        kind, (queries, keys), size = self.kind, self.heads, self.kind.head_size
        own, query_rows = partition_heads(len(queries), len(keys), ranks, index), size * (1 + kind.gated)
        first_key, of_keys = len(queries) * query_rows, scaled(own.key_value, size)
        inputs = scaled(own.query, query_rows), *(shifted(of_keys, first_key + at) for at in (0, len(keys) * size))
        heads = Heads(shifted(own.query, queries.start), shifted(own.key_value, keys.start))
        return HeadShare(replace(self, heads=heads), inputs, scaled(own.query, size))

    def mix_costs(self, conditions: Conditions) -> Costs:
        kind, heads, value_bytes = self.kind, self.heads, conditions.value_bytes
        gates = self.last.weight.shape[1] * kind.gated
        size = self._kernel_head_size(conditions)
        widened = size > kind.head_size
        flops, moved = 2 * len(heads.query) * size, 2 * (self.first.weight.shape[0] - gates)  # by the rotation
        saved: float = (3 if self.qk_norms else 2) * (len(heads.query) + len(heads.key_value)) * size
        saved += self.last.weight.shape[1] * widened  # the output again, cut back
        if self.last.takes_fp8 and self.last.keeps_inputs and not kind.gated:
            saved += self.last.weight.shape[1] / value_bytes
        costs = Costs(Work(0, flops, moved, 3), Work(0, 2.5 * flops, 1.5 * moved, 3), size=Size(saved=saved + gates))
        if conditions.cut_rows:  # two parts are merged, and the earlier keys' gradients are grouped, joined and summed
            queries, keys = len(heads.query) * size, 2 * len(heads.key_value) * size
            forward = Work(moved=8 * queries + 2 * keys, calls=45)
            backward = Work(moved=8 * queries + 3 * keys, calls=60, revisited=4 * queries + 8 * keys)
            costs = total([costs, Costs(forward, backward, size=Size(carried=keys))])
        return total([costs, self.gate_costs(conditions)]) if kind.gated else costs

    def mix_bytes(self, tokens: int, conditions: Conditions) -> float:
        values = BACKWARD_VALUES * self.last.weight.shape[1] + self.tensors.hidden_size
        # One row's query, key, value, output and output's gradient.
        padded = (3 * len(self.heads.query) + 2 * len(self.heads.key_value)) * self.kind.head_size
        longest = min(tokens * conditions.cp, conditions.mixed_rows) * self._pads_rows(conditions)
        # The gradients of a row's keys and values: for each head of queries, grouped, and joined to the segment's own.
        earlier = (2 * len(self.heads.query) + 2 * len(self.heads.key_value)) * self._kernel_head_size(conditions)
        by_row = (longest * padded + conditions.cut_rows * earlier) / conditions.cp
        return (tokens * values + by_row) * conditions.value_bytes

    def _kernel_head_size(self, conditions: Conditions) -> int:
        value_bytes, fused, generation, *_ = conditions
        size, may_fuse = self.kind.head_size, fused and not conditions.cut_rows
        has_own = generation is None or (may_fuse and has_kernel(generation, value_bytes, size))
        return size if self.kind.rope or has_own else widened_head_size(size)

    def _pads_rows(self, conditions: Conditions) -> bool:
        on_hopper = (conditions.generation or 0) >= 9 and conditions.value_bytes == 2 and self.kind.rope is not None
        return on_hopper and conditions.mixed_rows >= shortest_row(-(-len(self.heads.query) // conditions.cp))

    def _cos_and_sin(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        rope, positions = self.kind.rope, batch.positions
        assert rope is not None
        turned = rope.turned(self.kind.head_size)
        if positions.ndim == 1:
            positions = positions[:, None]
        else:
            positions = positions[:, to_device(self._axes(turned // 2), positions.device)]
        frequencies = rope.token_frequencies(turned, batch.examples.whole_lengths, batch.examples.lengths)
        angles = (positions * to_device(frequencies, positions.device))[:, None]
        return angles.cos() * rope.amplitude, angles.sin() * rope.amplitude

    def _axes(self, frequencies: int) -> Tensor:
        """Which of time, row and column turns each."""
        sections = torch.tensor(self.kind.mrope_section)
        if not self.kind.interleaved_mrope:
            return torch.arange(3).repeat_interleave(sections)
        rounds, axes = torch.arange(frequencies) // 3, torch.arange(frequencies) % 3
        return axes * (rounds < sections[axes])

    def _alibi(self, batch: MicroBatch) -> Callable[[Tensor, Context], Inner]:
        slopes = alibi_slopes(self.kind.query_heads)[self.heads.query.start : self.heads.query.stop]
        return alibi_attention(slopes, self.kind.head_size, batch.positions, batch.examples, self.norm.gain.dtype)
