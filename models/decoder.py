"""The decoder: one micro-batch through one stage, forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..parallel.comm.group import Group
from ..parallel.device import to_device
from ..parallel.offload.activations import ActivationOffload, OffloadedActivation
from ..parallel.partition import share_length
from ..parallel.tensor.low_rank import random_keys
from ..parallel.tensor.sequence import TokenSplit
from ..parallel.tensor.vocabulary import NO_ID, VocabularyEmbedding, VocabularyHead
from .config.vision import Vision
from .layers.alibi import alibi_attention, alibi_slopes
from .layers.blocks import Backward, Block, Inner, back_through_norm, gate
from .layers.chunked_mlp import ChunkedMlp
from .layers.pointwise import add_and_norm
from .layers.rotary import RotaryAttention
from .layers.sdpa import Boundaries
from .shards import LayerShard, StageShard
from .vision.media import Medium, end_to_end, positions_of, share_of
from .vision.tower import Encoded, Tower

# Given the head and this rank's share of the final hidden states, records the loss and gives that share's gradient,
# if a backward pass follows.
Criterion = Callable[[VocabularyHead, Tensor, TokenSplit], Tensor | None]

Attention = Callable[[LayerShard, Tensor], Inner]
Blocks = tuple[Block, Block | ChunkedMlp]


class Recomputed(NamedTuple):
    """Of a stage's layers that have a backward pass, from its first."""

    whole: int = 0  # keep only their input
    cheap: int = 0  # the next so many keep all but the results of their norms and their gate
    offloaded: int = 0  # of the first kind, keep that input in host memory


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch as the decoder sees it: examples laid end to end, on the device."""

    ids: Tensor
    positions: Tensor  # with media, three for each token
    examples: Boundaries
    dropout_keys: Tensor | None
    media: Sequence[Medium] = ()  # their starts count from the micro-batch's

    @classmethod
    def of(
        cls,
        examples: Sequence[NDArray[np.int32]],
        longest_in_job: int,
        device: torch.device,
        dropout_seeds: Sequence[Sequence[int]] = (),
    ) -> "MicroBatch":
        """Without a seed for each example, nothing is dropped."""
        lengths = tuple(map(len, examples))
        ids = torch.from_numpy(np.concatenate(examples, dtype=np.int64))
        positions = torch.cat([torch.arange(length) for length in lengths])
        offsets = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)
        boundaries = Boundaries(lengths, to_device(offsets, device), set(lengths) == {longest_in_job})
        keys = [random_keys(length, *seed) for length, seed in zip(lengths, dropout_seeds, strict=False)]
        dropout_keys = to_device(torch.from_numpy(np.concatenate(keys)), device) if keys else None
        return cls(to_device(ids, device), to_device(positions, device), boundaries, dropout_keys)

    def with_media(self, vision: Vision, by_example: Sequence[Sequence[Medium]]) -> "MicroBatch":
        lengths, ids = self.examples.lengths, self.ids.clone()
        positions = torch.from_numpy(np.concatenate(list(map(partial(positions_of, vision), lengths, by_example))))
        media = end_to_end(lengths, by_example)
        for medium in media:
            ids[medium.start : medium.start + medium.tokens] = NO_ID
        return replace(self, ids=ids, positions=to_device(positions, ids.device), media=media)


class DecoderPass:
    """Under `torch.no_grad` it only goes forward, and keeps nothing."""

    def __init__(
        self,
        shard: StageShard,
        tokens: MicroBatch,
        group: Group,
        criterion: Criterion,
        recomputed: Recomputed,
        mlp_chunk_tokens: int,
        offload: ActivationOffload,
        tower: Tower | None = None,
    ) -> None:
        """With `mlp_chunk_tokens` 0, the MLP takes all tokens at once."""
        self._mlp_chunk_tokens, self._offload, self._tower = mlp_chunk_tokens, offload, tower
        self._shard, self._tokens, self._recomputed, self._criterion = shard, tokens, recomputed, criterion
        self._split = TokenSplit(group, len(tokens.ids), tokens.dropout_keys)
        self.boundary_shape = (share_length(len(tokens.ids), group.size), shard.architecture.hidden_size)
        # The backward pass takes these out again, which frees the memory.
        self._backwards: list[Backward] = []
        self._output_grad: Tensor | None = None
        self._encoded: list[Encoded] = []

    def forward(self, activation: Tensor | None) -> Tensor:
        shard, split, epsilon = self._shard, self._split, self._shard.architecture.norm_epsilon
        stream = self._embed(shard.embedding) if shard.embedding else activation
        assert stream is not None
        training, attention, update = torch.is_grad_enabled(), self._attention(stream.dtype), None
        (whole, cheap, offloaded), parked = self._recomputed, None
        for number, layer in enumerate(shard.layers, start=-shard.frozen_layers):
            keeps, blocks = training and number >= whole, self._blocks(layer, attention)
            if training and 0 <= number < whole:
                stream, update = stream if update is None else stream + update, None
                parked = OffloadedActivation(self._offload, stream, earlier=parked) if number < offloaded else None
                self._backwards.append(partial(_run_again, blocks, parked or stream, split))
            with torch.set_grad_enabled(keeps):
                for block in blocks:
                    stream, update, backward = block.forward(stream, update, split, number < whole + cheap)
                    self._backwards += [backward] * keeps
                    del backward
            if parked and number < offloaded:
                parked.let_go()
        if not shard.output:
            return stream if update is None else stream + update
        stream, normed = add_and_norm(stream, update, shard.output.norm.data, epsilon)
        del update
        self._output_grad = self._criterion(shard.output.head, normed, split)
        if training:
            self._backwards.append(partial(back_through_norm, stream, shard.output.norm, epsilon, stream_grad=None))
        else:
            self._output_grad = None
        return normed

    def input_gradient(self, output_grad: Tensor | None, defer_weight_gradients: bool) -> Tensor:
        self._split.deferring = defer_weight_gradients
        gradient, self._output_grad = self._output_grad if output_grad is None else output_grad, None
        assert gradient is not None
        while self._backwards:
            gradient = self._backwards.pop()(gradient)
        embedding = self._shard.embedding if self._shard.embedding and self._shard.embedding.weight.trains else None
        tower = self._tower if self._shard.tower and self._shard.tower.trains else None
        if embedding or tower:
            gathered = self._split.overlap(self._split.gather(gradient))
            if embedding:
                embedding.backward(self._tokens.ids, gathered)
            if tower:
                tower.backward(self._encoded, gathered)
        return gradient

    def weight_gradients(self) -> None:
        self._split.compute_weight_gradients()

    def _embed(self, embedding: VocabularyEmbedding) -> Tensor:
        group, tower = self._split.group, self._tower
        encoded = tower.encode(share_of(self._tokens.media, group.size, group.index), self._split) if tower else []
        self._encoded = [part for part in encoded if part.features.requires_grad]
        return embedding.forward(self._tokens.ids, self._split, encoded)

    def _blocks(self, layer: LayerShard, attention: Attention) -> Blocks:
        epsilon, chunk = self._shard.architecture.norm_epsilon, self._mlp_chunk_tokens
        return (
            Block(layer.attention_norm, epsilon, layer.qkv, partial(attention, layer), layer.attention_output),
            ChunkedMlp(layer.mlp_norm, epsilon, layer.gate_up, layer.down, chunk)
            if chunk
            else Block(layer.mlp_norm, epsilon, layer.gate_up, gate, layer.down),
        )

    def _attention(self, dtype: torch.dtype) -> Attention:
        architecture, tokens, heads = self._shard.architecture, self._tokens, self._shard.heads.query
        if architecture.rope:
            return RotaryAttention(architecture, len(heads), tokens.positions, tokens.examples)
        slopes = alibi_slopes(architecture.query_heads)[heads.start : heads.stop]
        attention = alibi_attention(slopes, architecture.head_size, tokens.positions, tokens.examples, dtype)
        return lambda layer, features: attention(features)


def _run_again(blocks: Blocks, kept: Tensor | OffloadedActivation, split: TokenSplit, gradient: Tensor) -> Tensor:
    """A layer's forward pass, and then its backward pass."""
    stream = kept.take() if isinstance(kept, OffloadedActivation) else kept
    stream, update, backward = blocks[0].forward(stream, None, split, recompute_cheap=False)
    backwards = [backward, blocks[1].backward_from(stream, update, split)]
    del update, backward
    while backwards:
        gradient = backwards.pop()(gradient)
    return gradient
