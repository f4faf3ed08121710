"""The decoder: one micro-batch through one stage, forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..parallel.comm.group import Group
from ..parallel.offload.activations import ActivationOffload, OffloadedActivation
from ..parallel.partition import share_length
from ..parallel.tensor.sequence import TokenSplit
from ..parallel.tensor.vocabulary import VocabularyEmbedding, VocabularyHead
from .layers.block import Backward, Context
from .media import share_of
from .micro_batch import MicroBatch
from .shards import LayerShard, StageShard
from .vision.tower import Encoded, Tower

# Given the head and this rank's share of the final hidden states, records the loss and gives that share's gradient,
# if a backward pass follows.
Criterion = Callable[[VocabularyHead, Tensor, TokenSplit], Tensor | None]


class Recomputed(NamedTuple):
    """Of a stage's layers that have a backward pass, from its first."""

    whole: int = 0  # keep only their input
    cheap: int = 0  # the next so many keep all but the results of their norms and their gate
    offloaded: int = 0  # of the first kind, keep that input in host memory


@dataclass
class DecoderPass:
    """Under `torch.no_grad` it only goes forward, and keeps nothing."""

    shard: StageShard
    batch: MicroBatch
    group: Group
    criterion: Criterion
    recomputed: Recomputed
    mlp_chunk_tokens: int  # with 0, the MLP takes all tokens at once
    offload: ActivationOffload
    tower: Tower | None = None

    def __post_init__(self) -> None:
        self._split = TokenSplit(self.group, len(self.batch.ids), self.batch.dropout_keys)
        self.boundary_shape = (share_length(len(self.batch.ids), self.group.size), self.shard.architecture.hidden_size)
        # The backward pass takes these out again, which frees the memory.
        self._backwards: list[Backward] = []
        self._output_grad: Tensor | None = None
        self._encoded: list[Encoded] = []

    def forward(self, activation: Tensor | None) -> Tensor:
        shard, split = self.shard, self._split
        stream = self._embed(shard.embedding) if shard.embedding else activation
        assert stream is not None
        training, context, update = torch.is_grad_enabled(), Context(self.batch, split, self.mlp_chunk_tokens), None
        (whole, cheap, offloaded), parked = self.recomputed, None
        for number, layer in enumerate(shard.layers, start=-shard.frozen_layers):
            keeps = training and number >= whole
            if training and 0 <= number < whole:
                stream, update = stream if update is None else stream + update, None
                parked = OffloadedActivation(self.offload, stream, earlier=parked) if number < offloaded else None
                self._backwards.append(partial(_run_again, layer, parked or stream, context))
            with torch.set_grad_enabled(keeps):
                for block in layer:
                    stream, update, backward = block.forward(stream, update, context, number < whole + cheap)
                    self._backwards += [backward] * keeps
                    del backward
            if parked and number < offloaded:
                parked.let_go()
        if not shard.output:
            return stream if update is None else stream + update
        stream, normed = shard.output.norm.forward(stream, update)
        del update
        self._output_grad = self.criterion(shard.output.head, normed, split)
        if training:
            self._backwards.append(partial(shard.output.norm.backward, stream))
        else:
            self._output_grad = None
        return normed

    def input_gradient(self, output_grad: Tensor | None, defer_weight_gradients: bool) -> Tensor:
        self._split.deferring = defer_weight_gradients
        gradient, self._output_grad = self._output_grad if output_grad is None else output_grad, None
        assert gradient is not None
        while self._backwards:
            gradient = self._backwards.pop()(gradient)
        embedding = self.shard.embedding if self.shard.embedding and self.shard.embedding.weight.trains else None
        tower = self.tower if self.shard.tower and self.shard.tower.trains else None
        if embedding or tower:
            gathered = self._split.overlap(self._split.gather(gradient))
            if embedding:
                embedding.backward(self.batch.ids, gathered)
            if tower:
                tower.backward(self._encoded, gathered)
        return gradient

    def weight_gradients(self) -> None:
        self._split.compute_weight_gradients()

    def _embed(self, embedding: VocabularyEmbedding) -> Tensor:
        group, tower = self._split.group, self.tower
        encoded = tower.encode(share_of(self.batch.media, group.size, group.index), self._split) if tower else []
        self._encoded = [part for part in encoded if part.features.requires_grad]
        return embedding.forward(self.batch.ids, self._split, encoded)


def _run_again(layer: LayerShard, kept: Tensor | OffloadedActivation, context: Context, gradient: Tensor) -> Tensor:
    """A layer's forward pass, and then its backward pass."""
    stream = kept.take() if isinstance(kept, OffloadedActivation) else kept
    stream, update, backward = layer.mixer.forward(stream, None, context, recompute_cheap=False)
    backwards = [backward, layer.feed_forward.backward_from(stream, update, context)]
    del update, backward
    while backwards:
        gradient = backwards.pop()(gradient)
    return gradient
