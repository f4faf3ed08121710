"""The dense SwiGLU MLP. TP ranks hold columns of it.

Long rows go through it a chunk of tokens at a time, so that its wide values never exist whole. It then keeps only its
input: the backward pass computes gate and up again, and each chunk's weight gradients at once. Chunks are cut from the
gathered tokens, so they add no collective.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...parallel.partition import chunk_length, partition_aligned
from ...parallel.tensor.fp8 import Fp8, Operand
from ...parallel.tensor.linear import Linear
from ...parallel.tensor.sequence import TokenSplit
from ..config.decoder import DecoderConfig, require
from .block import Backward, BlockKind, Context, Inner, LinearBlock
from .costs import Conditions, Costs, Size, total
from .linear_costs import matmul_work
from .pointwise import swiglu, swiglu_backward, swiglu_backward_to_fp8, swiglu_to_fp8
from .tensors import BlockTensors

# Values of gate and up that exist at once. Unfused operations make several copies in fp32.
FUSED_CHUNK_VALUES = 2**28
EAGER_CHUNK_VALUES = 2**26


@dataclass(frozen=True)
class Mlp(BlockKind):
    mlp_size: int
    mlp_bias: bool

    @classmethod
    def read(cls, config: DecoderConfig, layer: int) -> "Mlp":
        size = config.keys.intermediate_size // config.family.mlp_size_divisor
        require(size > 0, "intermediate_size is too small")
        return cls(size, config.is_on(config.family.mlp_bias))

    @property
    def max_tensor_ranks(self) -> int:
        return self.mlp_size

    def shard(self, tensors: BlockTensors) -> "MlpBlock":
        names, own = tensors.names, (self.mlp_size, partition_aligned(self.mlp_size, tensors.tp, tensors.tensor_index))
        norm = tensors.norm(names.mlp_norm, tensors.hidden_size)
        gate_up = tensors.column([(names.gate, *own), (names.up, *own)], self.mlp_bias)
        return MlpBlock(tensors, norm, gate_up, tensors.row(names.down, *own, self.mlp_bias))

    def chunk_tokens(self, tp: int, fused: bool) -> int:
        return chunk_length(FUSED_CHUNK_VALUES if fused else EAGER_CHUNK_VALUES, 2 * -(-self.mlp_size // tp))


class MlpBlock(LinearBlock):
    def inner(self, features: Tensor, context: Context) -> Inner:
        return Inner(self._gated(features), partial(self._back_through_gate, features), partial(self._gated, features))

    def forward(
        self, stream: Tensor, update: Tensor | None, context: Context, recompute_cheap: bool
    ) -> tuple[Tensor, Tensor, Backward]:
        if not context.mlp_chunk_tokens:
            return super().forward(stream, update, context, recompute_cheap)
        stream, normed = self.norm.forward_for(self.first, stream, update)
        inputs = self.first.gather(normed, context.split).wait()
        output = self.last.new_output(len(inputs), inputs)
        for rows, chunk in context.split.chunks(context.mlp_chunk_tokens):
            self.last.local_forward(self._gated(self._gate_up(inputs[rows], chunk)[0]), None, chunk, output[rows])
        del inputs, normed
        return stream, self.last.share_of(output, context.split), self.backward_from(stream, None, context)

    def backward_from(self, stream: Tensor, update: Tensor | None, context: Context) -> Backward:
        if not context.mlp_chunk_tokens:
            return super().backward_from(stream, update, context)
        stream = stream if update is None else stream + update

        def backward(stream_grad: Tensor) -> Tensor:
            return self.norm.backward(stream, self._back_through_chunks(stream, stream_grad, context), stream_grad)

        return backward

    def inner_costs(self, conditions: Conditions) -> Costs:
        return total([self.gate_costs(conditions), Costs(size=Size(saved=self.first.weight.shape[0]))])

    def costs(self, conditions: Conditions) -> Costs:
        costs, share = super().costs(conditions), self.tensors.hidden_size / self.tensors.tp
        if not conditions.mlp_chunk_tokens:
            return costs
        repeated = matmul_work(self.first, calls=3)._replace(moved=2 * share + 3 * self.last.weight.shape[1])
        return Costs(
            costs.forward._replace(ringed=0, ringed_weights=0),
            costs.input_gradient.plus(repeated),
            costs.weight_gradient._replace(collectives=1),
            again=costs.again.plus(repeated, times=-1).local(),
            size=costs.size._replace(saved=share, cheap=0, regained=0, deferred=0),
        )

    def temporary_bytes(self, tokens: int, conditions: Conditions) -> float:
        width, states = self.last.weight.shape[1], tokens * self.tensors.hidden_size * conditions.value_bytes
        has_both = self.tensors.tuning.fp8 and not self.first.takes_fp8  # the gradient, and its cast
        gradient_bytes = 2 * (conditions.working_bytes + has_both)
        if chunk := min(tokens, conditions.mlp_chunk_tokens):
            return chunk * width * (gradient_bytes + 3 * conditions.value_bytes) + 3 * states
        return tokens * width * gradient_bytes + 2 * states

    def _back_through_chunks(self, stream: Tensor, stream_grad: Tensor, context: Context) -> Tensor:
        first, last, split = self.first, self.last, context.split
        gathering = first.gather(self.norm.forward_for(first, stream)[1], split)
        output_grad, inputs = split.overlap(last.gather(stream_grad, split, is_input=False)), gathering.wait()
        input_grad, bias_grads = last.new_output(len(inputs), inputs), list[Tensor]()
        for rows, chunk in split.chunks(context.mlp_chunk_tokens):
            gate_up, first_hidden = self._gate_up(inputs[rows], chunk)
            gradient = self._back_through_gate(gate_up, self._back_through_last(gate_up, output_grad[rows], chunk))
            del gate_up
            input_grad[rows] = _back_through(first, inputs[rows], first_hidden, gradient, chunk)
            if first.bias and first.bias.trains:
                assert isinstance(gradient, Tensor)
                bias_grads.append(gradient.sum(0, keepdim=True, dtype=torch.float32))
            del gradient
        del gathering, output_grad, inputs
        scattering = split.sum_and_scatter(input_grad)
        for linear in (last, first):
            linear.announce_weight_gradients()
        last.add_bias_gradient(stream_grad)
        if bias_grads:
            first.add_bias_gradient(torch.cat(bias_grads))
        return scattering.wait()

    def _gated(self, gate_up: Tensor) -> Operand:
        return Fp8(*swiglu_to_fp8(gate_up), gate_up.dtype) if self.last.takes_fp8 else swiglu(gate_up)

    def _back_through_gate(self, gate_up: Tensor, output_grad: Tensor) -> Operand:
        if self.first.takes_fp8 and not self.first.bias:
            return Fp8(*swiglu_backward_to_fp8(gate_up, output_grad), gate_up.dtype)
        return swiglu_backward(gate_up, output_grad)

    def _gate_up(self, inputs: Operand, chunk: TokenSplit) -> tuple[Tensor, Tensor | None]:
        return self.first.local_forward(inputs, self.first.bias.data if self.first.bias else None, chunk)

    def _back_through_last(self, gate_up: Tensor, output_grad: Operand, chunk: TokenSplit) -> Tensor:
        last = self.last
        if not last.keeps_inputs:
            return last.local_backward(output_grad, chunk)[0]
        features = self._gated(gate_up)
        return _back_through(last, features, last.adapter_hidden(features, chunk), output_grad, chunk)


def _back_through(
    linear: Linear, inputs: Operand, hidden: Tensor | None, gradient: Operand, chunk: TokenSplit
) -> Tensor:
    gradient = linear.operand(gradient, is_input=False)
    input_grad, hidden_grad = linear.local_backward(gradient, chunk)
    linear.add_weight_gradients(inputs, hidden, hidden_grad, gradient, chunk)
    return input_grad
