"""Attention with rotary positions, for one micro-batch and one rank's heads."""

import torch
from torch import Tensor

from ...parallel.device import to_device
from ..config.architecture import Architecture
from ..shards import LayerShard
from .blocks import Inner
from .pointwise import rotate, rotate_backward
from .sdpa import Boundaries, attend, with_gradients


class RotaryAttention:
    def __init__(self, architecture: Architecture, query_heads: int, positions: Tensor, examples: Boundaries) -> None:
        self._architecture, self._query_heads, self._examples = architecture, query_heads, examples
        rope = architecture.rope
        assert rope is not None
        frequencies = rope.token_frequencies(architecture.head_size, examples.lengths)
        if positions.ndim == 1:
            positions = positions[:, None]
        else:  # time, row and column each turn a section of the frequencies
            assert architecture.vision is not None
            sections = zip(positions.split(1, dim=1), architecture.vision.mrope_section, strict=True)
            positions = torch.cat([axis.expand(-1, count) for axis, count in sections], dim=1)
        angles = (positions * to_device(frequencies, positions.device))[:, None]
        self._cos, self._sin = angles.cos() * rope.amplitude, angles.sin() * rope.amplitude

    def __call__(self, layer: LayerShard, features: Tensor) -> Inner:
        architecture, query_heads = self._architecture, self._query_heads
        qkv = features.view(features.shape[0], -1, architecture.head_size)
        settings = ([norm.data for norm in layer.qk_norms], architecture.norm_epsilon, self._cos, self._sin)
        rotated, window = rotate(qkv, query_heads, *settings), architecture.windows[layer.index]
        inputs = (rotated[:, :query_heads], rotated[:, query_heads:], qkv[:, rotated.shape[1] :])
        output, back_through_attention = with_gradients(lambda q, k, v: attend(q, k, v, self._examples, window), inputs)

        def backward(output_grad: Tensor) -> Tensor:
            qkv_grad, norm_grads = rotate_backward(qkv, back_through_attention(output_grad), *settings)
            for norm, gradient in zip(layer.qk_norms, norm_grads, strict=True):
                if norm.trains:
                    norm.add_gradient(gradient)
            return qkv_grad.flatten(1)

        return Inner(output.flatten(1), backward)
