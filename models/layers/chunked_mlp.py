"""The MLP of long rows, a chunk of tokens at a time, so that its wide values never exist whole.

It keeps only its input. The backward pass computes gate and up again, and each chunk's weight gradients at once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...parallel.partition import chunk_length
from ...parallel.shards import Parameter
from ...parallel.tensor.linear import ColumnLinear, Linear, RowLinear
from ...parallel.tensor.sequence import TokenSplit
from .blocks import Backward, back_through_norm
from .pointwise import add_and_norm, swiglu, swiglu_backward

# Values of gate and up that exist at once. Unfused operations make several copies in fp32.
FUSED_CHUNK_VALUES = 2**28
EAGER_CHUNK_VALUES = 2**26


def usual_chunk_tokens(mlp_size: int, fused: bool) -> int:
    """For a rank's part of the MLP."""
    return chunk_length(FUSED_CHUNK_VALUES if fused else EAGER_CHUNK_VALUES, 2 * mlp_size)


class ChunkedMlp(NamedTuple):
    """It stands in for a `Block`. Chunks are cut from the gathered tokens, so there are no more collectives."""

    norm: Parameter
    epsilon: float
    first: ColumnLinear
    last: RowLinear
    chunk_tokens: int

    def forward(
        self, stream: Tensor, update: Tensor | None, split: TokenSplit, recompute_cheap: bool
    ) -> tuple[Tensor, Tensor, Backward]:
        stream, normed = add_and_norm(stream, update, self.norm.data, self.epsilon)
        inputs = split.gather(normed).wait()
        output = torch.empty_like(inputs)
        for rows, chunk in split.chunks(self.chunk_tokens):
            features = swiglu(self._gate_up(inputs[rows], chunk)[0])
            output[rows] = self.last.local_forward(features, None, chunk)[0]
            del features
        del inputs, normed
        return stream, self.last.share_of(output, split), self.backward_from(stream, None, split)

    def backward_from(self, stream: Tensor, update: Tensor | None, split: TokenSplit) -> Backward:
        """That of `forward`, which it does not need to run."""
        stream = stream if update is None else stream + update

        def backward(stream_grad: Tensor) -> Tensor:
            normed_grad = self._back_through_layers(stream, stream_grad, split)
            return back_through_norm(stream, self.norm, self.epsilon, normed_grad, stream_grad)

        return backward

    def _back_through_layers(self, stream: Tensor, stream_grad: Tensor, split: TokenSplit) -> Tensor:
        first, last = self.first, self.last
        gathering = split.gather(add_and_norm(stream, None, self.norm.data, self.epsilon)[1])
        output_grad, inputs = split.overlap(split.gather(stream_grad)), gathering.wait()
        input_grad, bias_grads = torch.empty_like(inputs), list[Tensor]()
        for rows, chunk in split.chunks(self.chunk_tokens):
            gate_up, first_hidden = self._gate_up(inputs[rows], chunk)
            gradient = swiglu_backward(gate_up, self._back_through_last(gate_up, output_grad[rows], chunk))
            del gate_up
            input_grad[rows] = _back_through(first, inputs[rows], first_hidden, gradient, chunk)
            if first.bias and first.bias.trains:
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

    def _gate_up(self, inputs: Tensor, chunk: TokenSplit) -> tuple[Tensor, Tensor | None]:
        return self.first.local_forward(inputs, self.first.bias.data if self.first.bias else None, chunk)

    def _back_through_last(self, gate_up: Tensor, output_grad: Tensor, chunk: TokenSplit) -> Tensor:
        last = self.last
        if not last.keeps_inputs:
            return last.local_backward(output_grad, chunk)[0]
        features = swiglu(gate_up)
        return _back_through(last, features, last.adapter_hidden(features, chunk), output_grad, chunk)


def _back_through(
    linear: Linear, inputs: Tensor, hidden: Tensor | None, output_grad: Tensor, chunk: TokenSplit
) -> Tensor:
    input_grad, hidden_grad = linear.local_backward(output_grad, chunk)
    linear.add_weight_gradients(inputs, hidden, hidden_grad, output_grad, chunk)
    return input_grad
