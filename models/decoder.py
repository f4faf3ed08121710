"""The decoder: one micro-batch through one stage, forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..parallel.group import Group
from ..parallel.kernels import to_device
from ..parallel.low_rank import random_keys
from ..parallel.sequence import TokenSplit, share_length
from ..parallel.vocabulary import VocabularyHead
from .alibi import Alibi, alibi_slopes
from .attention import Boundaries, attend
from .pointwise import add_and_norm, rms_norm, split_and_rotate, swiglu
from .shards import LayerShard, StageShard

# Given the head and this rank's share of the final hidden states, records the loss and gives that share's gradient,
# if a backward pass follows.
Criterion = Callable[[VocabularyHead, Tensor, TokenSplit], Tensor | None]

Positioning = tuple[Tensor, Tensor] | Alibi  # RoPE's cosine and sine, each `[tokens, 1, head size / 2]`, or the bias


@dataclass(frozen=True)
class Tokens:
    """A micro-batch as the decoder sees it: examples laid end to end, on the device."""

    ids: Tensor
    positions: Tensor
    examples: Boundaries
    dropout_keys: Tensor | None

    @classmethod
    def of(
        cls,
        examples: Sequence[NDArray[np.int32]],
        longest_in_job: int,
        device: torch.device,
        dropout_seeds: Sequence[Sequence[int]] = (),
    ) -> "Tokens":
        """Without a seed for each example, nothing is dropped."""
        lengths = tuple(map(len, examples))
        ids = torch.from_numpy(np.concatenate(examples, dtype=np.int64))
        positions = torch.cat([torch.arange(length) for length in lengths])
        offsets = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
        boundaries = Boundaries(lengths, to_device(offsets, device), set(lengths) == {longest_in_job})
        keys = [random_keys(length, *seed) for length, seed in zip(lengths, dropout_seeds, strict=False)]
        dropout_keys = to_device(torch.from_numpy(np.concatenate(keys)), device) if keys else None
        return cls(to_device(ids, device), to_device(positions, device), boundaries, dropout_keys)


class DecoderPass:
    """Under `torch.no_grad` it only goes forward, and keeps nothing."""

    def __init__(
        self, shard: StageShard, tokens: Tokens, group: Group, recompute_layers: int, criterion: Criterion
    ) -> None:
        self._shard, self._tokens, self._criterion = shard, tokens, criterion
        self._frozen, others = shard.layers[: shard.frozen_layers], shard.layers[shard.frozen_layers :]
        self._recomputed, self._kept = others[:recompute_layers], others[recompute_layers:]
        self._split = TokenSplit(group, len(tokens.ids), tokens.dropout_keys)
        self.boundary_shape = (share_length(len(tokens.ids), group.size), shard.architecture.hidden_size)
        # What the backward pass needs, which it takes out again so that the memory is freed.
        self._inputs: list[Tensor] = []  # of each recomputed layer, and then of the first kept one
        self._output: Tensor | None = None
        self._output_grad: Tensor | None = None

    def forward(self, activation: Tensor | None) -> Tensor:
        shard, split = self._shard, self._split
        x = shard.embedding.forward(self._tokens.ids, split) if shard.embedding else activation
        assert x is not None
        positioning = self._positioning(x.dtype)
        with torch.no_grad():
            x = self._through(self._frozen, x, positioning)
        self._inputs = [x.requires_grad_()]
        for layer in self._recomputed:
            with torch.no_grad():
                x = self._through([layer], x, positioning)
            self._inputs.append(x.requires_grad_())
        x = self._through(self._kept, x, positioning)
        if shard.output:
            x = rms_norm(x, shard.output.norm.tracked(), shard.architecture.norm_epsilon)
            self._output_grad = self._criterion(shard.output.head, x.detach(), split)
        if torch.is_grad_enabled():
            self._output = x
        else:
            self._inputs.clear()
        return x.detach()

    def input_gradient(self, output_grad: Tensor | None, defer_weight_gradients: bool) -> Tensor:
        self._split.deferring = defer_weight_gradients
        gradient = self._output_grad if output_grad is None else output_grad
        assert self._output is not None
        gradient = _backward(self._output, gradient, self._inputs.pop())
        self._output = self._output_grad = None
        if self._recomputed:
            positioning = self._positioning(gradient.dtype)
            for layer in reversed(self._recomputed):
                x = self._inputs.pop()
                gradient = _backward(self._through([layer], x, positioning), gradient, x)
        if self._shard.embedding and self._shard.embedding.weight.trains:
            self._shard.embedding.backward(self._tokens.ids, gradient, self._split)
        return gradient

    def weight_gradients(self) -> None:
        self._split.compute_weight_gradients()

    def _through(self, layers: Sequence[LayerShard], x: Tensor, positioning: Positioning) -> Tensor:
        """Each update joins the residual inside the next norm's kernel."""
        epsilon, split = self._shard.architecture.norm_epsilon, self._split
        update = None
        for layer in layers:
            if update is None:
                normed = rms_norm(x, layer.attention_norm.tracked(), epsilon)
            else:
                x, normed = add_and_norm(x, update, layer.attention_norm.tracked(), epsilon)
            x, normed = add_and_norm(x, self._attention(layer, normed, positioning), layer.mlp_norm.tracked(), epsilon)
            update = layer.down(swiglu(layer.gate_up(normed, split)), split)
        return x if update is None else x + update

    def _attention(self, layer: LayerShard, normed: Tensor, positioning: Positioning) -> Tensor:
        architecture, examples = self._shard.architecture, self._tokens.examples
        heads = self._shard.heads
        head_counts = [len(heads.query), len(heads.key_value), len(heads.key_value)]
        qkv = layer.qkv(normed, self._split)
        if isinstance(positioning, Alibi):
            query, key, value = qkv.view(len(qkv), sum(head_counts), -1).split(head_counts, dim=1)
            attended = positioning.attend(query, key, value, examples)
        else:
            qk_norms = [norm.tracked() for norm in layer.qk_norms]
            query, key, value = split_and_rotate(qkv, head_counts, qk_norms, architecture.norm_epsilon, *positioning)
            attended = attend(query, key, value, examples, architecture.windows[layer.index])
        return layer.attention_output(attended.flatten(1), self._split)

    def _positioning(self, dtype: torch.dtype) -> Positioning:
        architecture, positions, heads = self._shard.architecture, self._tokens.positions, self._shard.heads.query
        rope = architecture.rope
        if rope is None:
            slopes = alibi_slopes(architecture.query_heads)[heads.start : heads.stop]
            return Alibi(slopes, architecture.head_size, positions, dtype)
        frequencies = rope.token_frequencies(architecture.head_size, self._tokens.examples.lengths)
        angles = (positions[:, None] * to_device(frequencies, positions.device))[:, None]
        return angles.cos() * rope.amplitude, angles.sin() * rope.amplitude


def _backward(output: Tensor, output_grad: Tensor | None, leaf: Tensor) -> Tensor:
    output.backward(output_grad)
    assert leaf.grad is not None
    return leaf.grad
