"""A toy token mixer: each token gets the running mean of its example's features. Autograd gives its backward pass."""

from dataclasses import dataclass

import torch

from shardline.models.layers.block import BlockKind, Inner, LinearBlock, with_gradients
from shardline.models.layers.costs import Costs, Size, Work
from shardline.models.layers.registry import MIXERS
from shardline.parallel.partition import partition
from shardline.parallel.shards import Parameter


@dataclass(frozen=True)
class RunningMean(BlockKind):
    width: int

    @classmethod
    def read(cls, config, layer):
        return cls(config.keys.model_extra["mean_width"])

    @property
    def max_tensor_ranks(self):
        return self.width

    def shard(self, tensors):
        own = partition(self.width, tensors.tp, tensors.tensor_index)
        norm = tensors.norm("input_layernorm", tensors.hidden_size)
        first = tensors.column([("self_attn.in_proj", self.width, own)], bias=False)
        scales = tensors.plain("self_attn.scales", (self.width,), own)  # split
        gain = tensors.plain("self_attn.gain", (1,))  # copied
        last = tensors.row("self_attn.out_proj", self.width, own, bias=False)
        return RunningMeanBlock(tensors, norm, first, last, (scales, gain))


@dataclass
class RunningMeanBlock(LinearBlock):
    own: tuple[Parameter, ...]

    def inner(self, features, context):
        def mix(features, scales, gain):
            examples = (features * scales).tanh().split(context.batch.examples.lengths)
            return gain * torch.cat([each.cumsum(0) for each in examples]) / (context.batch.positions[:, None] + 1)

        output, back = with_gradients(mix, [features, *(parameter.data for parameter in self.own)])

        def backward(output_grad):
            features_grad, *own_grads = back(output_grad)
            for parameter, gradient in zip(self.own, own_grads, strict=True):
                parameter.add_gradient(gradient)
            return features_grad

        return Inner(output, backward)

    def inner_costs(self, conditions):
        width = self.first.weight.shape[0]
        return Costs(Work(moved=10 * width, calls=5), Work(moved=15 * width, calls=8), size=Size(saved=3 * width))

    def temporary_bytes(self, tokens, conditions):
        return 2 * tokens * self.first.weight.shape[0] * conditions.working_bytes


MIXERS["running_mean"] = RunningMean
