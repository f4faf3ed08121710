"""The decoder: one micro-batch through one stage, forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..parallel.group import Group
from ..parallel.kernels import to_device
from ..parallel.sequence import TokenSplit, share_length
from ..parallel.vocabulary import VocabularyHead
from .attention import Boundaries, attend
from .pointwise import add_and_norm, rms_norm, split_and_rotate, swiglu
from .shards import LayerShard, StageShard

# Given the head and this rank's share of the final hidden states, records the loss and gives that share's gradient.
Criterion = Callable[[VocabularyHead, Tensor, TokenSplit], Tensor]


@dataclass(frozen=True)
class Tokens:
    """A micro-batch as the decoder sees it: examples laid end to end, on the device."""

    ids: Tensor
    positions: Tensor
    examples: Boundaries


class DecoderPass:
    def __init__(
        self, shard: StageShard, tokens: Tokens, group: Group, recompute_layers: int, criterion: Criterion
    ) -> None:
        self._shard, self._tokens, self._criterion = shard, tokens, criterion
        self._recomputed, self._kept = shard.layers[:recompute_layers], shard.layers[recompute_layers:]
        self._split = TokenSplit(group, len(tokens.ids))
        self.boundary_shape = (share_length(len(tokens.ids), group.size), shard.architecture.hidden_size)
        # What the backward pass needs, which it takes out again so that the memory is freed.
        self._inputs: list[Tensor] = []  # of each recomputed layer, and then of the first kept one
        self._output: Tensor | None = None
        self._output_grad: Tensor | None = None

    def forward(self, activation: Tensor | None) -> Tensor:
        shard, split = self._shard, self._split
        x = shard.embedding.forward(self._tokens.ids, split) if shard.embedding else activation
        assert x is not None
        rotation = self._rotation()
        self._inputs = [x.requires_grad_()]
        for layer in self._recomputed:
            with torch.no_grad():
                x = self._through([layer], x, rotation)
            self._inputs.append(x.requires_grad_())
        x = self._through(self._kept, x, rotation)
        if shard.output:
            x = rms_norm(x, shard.output.norm.tracked(), shard.architecture.norm_epsilon)
            self._output_grad = self._criterion(shard.output.head, x.detach(), split)
        self._output = x
        return x.detach()

    def input_gradient(self, output_grad: Tensor | None, defer_weight_gradients: bool) -> Tensor:
        self._split.deferring = defer_weight_gradients
        gradient = self._output_grad if output_grad is None else output_grad
        assert self._output is not None
        gradient = _backward(self._output, gradient, self._inputs.pop())
        self._output = self._output_grad = None
        if self._recomputed:
            rotation = self._rotation()
            for layer in reversed(self._recomputed):
                x = self._inputs.pop()
                gradient = _backward(self._through([layer], x, rotation), gradient, x)
        if self._shard.embedding:
            self._shard.embedding.backward(self._tokens.ids, gradient, self._split)
        return gradient

    def weight_gradients(self) -> None:
        self._split.compute_weight_gradients()

    def _through(self, layers: Sequence[LayerShard], x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        """Each update joins the residual inside the next norm's kernel."""
        epsilon, split = self._shard.architecture.norm_epsilon, self._split
        update = None
        for layer in layers:
            if update is None:
                normed = rms_norm(x, layer.attention_norm.tracked(), epsilon)
            else:
                x, normed = add_and_norm(x, update, layer.attention_norm.tracked(), epsilon)
            x, normed = add_and_norm(x, self._attention(layer, normed, rotation), layer.mlp_norm.tracked(), epsilon)
            update = layer.down(swiglu(layer.gate_up(normed, split)), split)
        return x if update is None else x + update

    def _attention(self, layer: LayerShard, normed: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        architecture = self._shard.architecture
        head_counts = [layer.query_heads, layer.key_value_heads, layer.key_value_heads]
        qk_norms = [norm.tracked() for norm in layer.qk_norms]
        qkv = layer.qkv(normed, self._split)
        query, key, value = split_and_rotate(qkv, head_counts, qk_norms, architecture.norm_epsilon, *rotation)
        attended = attend(query, key, value, self._tokens.examples, architecture.windows[layer.index])
        return layer.attention_output(attended.flatten(1), self._split)

    def _rotation(self) -> tuple[Tensor, Tensor]:
        """Cosine and sine, `[tokens, 1, head size / 2]`."""
        architecture, positions = self._shard.architecture, self._tokens.positions
        frequencies = architecture.rope.token_frequencies(architecture.head_size, self._tokens.examples.lengths)
        angles = (positions[:, None] * to_device(frequencies, positions.device))[:, None]
        return angles.cos() * architecture.rope.amplitude, angles.sin() * architecture.rope.amplitude


def _backward(output: Tensor, output_grad: Tensor | None, leaf: Tensor) -> Tensor:
    output.backward(output_grad)
    assert leaf.grad is not None
    return leaf.grad
