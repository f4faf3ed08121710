"""The decoder: one micro-batch through one stage, forward and backward."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..parallel.comm.group import Group
from ..parallel.offload.activations import ActivationOffload, OffloadedActivation
from ..parallel.shards import Parameter
from ..parallel.tensor.sequence import TokenSplit
from ..parallel.tensor.vocabulary import VocabularyHead
from .balance import LoadBalance
from .layers.block import Backward, Context
from .media import share_of
from .micro_batch import MicroBatch
from .shards import LayerShard, StageShard
from .vision.deepstack import DeepStack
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
    balance: LoadBalance | None = None
    tp_comm_overlap: bool = False
    wait_for: Callable[[Iterable[Parameter]], None] = lambda _: None  # new weights may still be on their way

    def __post_init__(self) -> None:
        self._split = TokenSplit(self.group, len(self.batch.ids), self.batch.dropout_keys, self.tp_comm_overlap)
        architecture, layers = self.shard.architecture, self.shard.layer_indices
        self._deep = DeepStack(architecture.deep_levels, self.batch, self._split)
        self.input_shape = (self._deep.message_rows(layers.start), architecture.hidden_size)
        self.output_shape = (self._deep.message_rows(layers.stop), architecture.hidden_size)
        # The backward pass takes these out again, which frees the memory.
        self._backwards: list[Backward] = []
        self._output_grad: Tensor | None = None
        self._encoded: list[Encoded] = []

    def forward(self, activation: Tensor | None) -> Tensor:
        shard, split, deep = self.shard, self._split, self._deep
        stream = self._first_stream(activation)
        training, context = torch.is_grad_enabled(), Context(self.batch, split, self.mlp_chunk_tokens, self.balance)
        (whole, cheap, offloaded), update, parked = self.recomputed, None, None
        for index, layer in zip(shard.layer_indices, shard.layers, strict=True):
            number = index - shard.layer_indices.start - shard.frozen_layers
            keeps = training and number >= whole
            if training and 0 <= number < whole:
                stream, update = stream if update is None else stream + update, None
                parked = OffloadedActivation(self.offload, stream, earlier=parked) if number < offloaded else None
                self._backwards.append(partial(_run_again, layer, parked or stream, context))
            with torch.set_grad_enabled(keeps):
                for block in layer:
                    self.wait_for(block.tensors.parameters)
                    stream, update, backward = block.forward(stream, update, context, number < whole + cheap)
                    self._backwards += [backward] * keeps
                    del backward
            if parked and number < offloaded:
                parked.let_go()
            if index < deep.levels:
                stream = deep.add_level(stream)
                self._backwards += [deep.note_gradient] * (training and number >= 0)
        if not shard.output:
            return deep.pack(stream if update is None else stream + update)
        self.wait_for([shard.output.norm.weight, shard.output.head.weight])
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
        gradient, self._output_grad = self._output_grad, None
        if output_grad is not None:
            gradient = self._deep.unpack_gradient(output_grad, self.shard.layer_indices.stop)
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
                tower.backward(self._encoded, chain([gathered], self._deep.gradients_for_tower()))
        return self._deep.pack_gradient(gradient)

    def weight_gradients(self) -> None:
        self._split.compute_weight_gradients()

    def _first_stream(self, activation: Tensor | None) -> Tensor:
        if not (embedding := self.shard.embedding):
            assert activation is not None
            return self._deep.unpack(activation, self.shard.layer_indices.start)
        group, tower = self._split.group, self.tower
        if self.shard.tower:
            self.wait_for(self.shard.tower.parameters())
        encoded = tower.encode(share_of(self.batch.media, group.size, group.index), self._split) if tower else []
        self._encoded = encoded if torch.is_grad_enabled() and self.shard.tower and self.shard.tower.trains else []
        self.wait_for([embedding.weight])
        stream = embedding.forward(self.batch.ids, self._split, (part[:2] for part in encoded))
        self._deep.take_from_tower(encoded, stream)
        return stream


def _run_again(layer: LayerShard, kept: Tensor | OffloadedActivation, context: Context, gradient: Tensor) -> Tensor:
    """A layer's forward pass, and then its backward pass."""
    stream = kept.take() if isinstance(kept, OffloadedActivation) else kept
    stream, update, backward = layer.mixer.forward(stream, None, context, recompute_cheap=False)
    backwards = [backward, layer.feed_forward.backward_from(stream, update, context)]
    del update, backward
    while backwards:
        gradient = backwards.pop()(gradient)
    return gradient
