"""Runs transformers' own vision tower on Shardline's weights. Each TP rank has all of it, and a share of the media."""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...parallel.device import to_device
from ...parallel.partition import fill_in_order
from ...parallel.tensor.low_rank import LowRank
from ..config.vision import TOWER, Vision
from ..layers.attention.sdpa import attend_both_ways
from ..media import Clip
from .shard import TowerShard

CHUNK_PATCHES = 2**14  # that run at once, unless one step has more
ATTENTION = "shardline_flash"  # transformers passes all frames in one call only to a name with `flash` in it
_CONFIG_KEYS = {
    *("depth", "hidden_size", "intermediate_size", "out_hidden_size", "num_heads", "hidden_act"),
    *("patch_size", "temporal_patch_size", "spatial_merge_size"),
    *("window_size", "fullatt_block_indexes", "num_position_embeddings", "deepstack_visual_indexes"),
}

Pixels = Callable[[Clip], Tensor]  # `[frames, height, width, colours]`, normalised, on the device


class Encoded(NamedTuple):
    places: Tensor  # among the tokens that were asked for
    features: Tensor  # with their graph, if the tower trains
    deep: Sequence[Tensor]  # likewise, for each of DeepStack's levels


class Tower:
    """Build it once the shard's parameters are allocated. The module's own are views of them."""

    def __init__(self, vision: Vision, shard: TowerShard, pixels: Pixels) -> None:
        self._vision, self._shard, self._pixels = vision, shard, pixels
        self._device = shard.parameters()[0].data.device
        self._module = _without_weights(vision, self._device)
        views = {parameter: nn.Parameter(parameter.data) for parameter in shard.parameters()}
        named = {name.removeprefix(TOWER): views[parameter] for name, parameter in shard.tensors.items()}
        self._module.requires_grad_(False).load_state_dict(named, assign=True)
        self._trained = {parameter: view.requires_grad_() for parameter, view in views.items() if parameter.trains}
        # Its kernel is its stride. As a convolution it would be far slower, and round fp32 to TF32.
        embedding = cast(nn.Conv3d, self._module.get_submodule("patch_embed.proj"))
        _replace_forward(embedding, lambda x: F.linear(x.flatten(1), embedding.weight.flatten(1), embedding.bias))
        for block in self._module.get_submodule("blocks").children():
            _replace_forward(block, functools.partial(self._keeping_only_inputs, block.forward))
        self._dropout_keys: Tensor | None = None  # of the tokens that are running
        for path, adapter in shard.adapters.items():
            update = functools.partial(self._adapted, adapter, views[adapter.down], views[adapter.up])
            self._module.get_submodule(path.removeprefix(TOWER)).register_forward_hook(update)

    def encode(self, clips: Sequence[Clip], tokens: range, dropout_keys: Tensor | None) -> list[Encoded]:
        """For these `tokens` of a micro-batch. A step that reaches past them runs whole, and gives only their part."""
        encoded, merge = [], self._vision.spatial_merge_size
        for chunk in fill_in_order(self._parts(clips), CHUNK_PATCHES):
            in_order = np.concatenate([part.places for part, _ in chunk])
            places, wanted = (
                to_device(torch.from_numpy(in_order), self._device),
                slice(*in_order.searchsorted([tokens.start, tokens.stop])),
            )
            grids = [(len(steps), medium.rows * merge, medium.columns * merge) for (medium, steps), _ in chunk]
            patches = torch.cat([as_patches(self._vision, frames) for _, frames in chunk])
            self._dropout_keys = None if dropout_keys is None else dropout_keys[places]
            output = self._module(patches, to_device(torch.tensor(grids), self._device))
            deep = [level[wanted] for level in output.get("deepstack_features", ())]
            encoded.append(Encoded(places[wanted] - tokens.start, output.pooler_output[wanted], deep))
        return encoded

    def backward(self, encoded: list[Encoded], gradients: Iterable[Tensor]) -> None:
        """`gradients` are of all those tokens: at the embedding, then by level. It empties `encoded`."""
        by_level = [[gradient[part.places] for part in encoded] for gradient in gradients]
        for parameter in self._trained:
            parameter.clear_if_stale()
        sums, views = [parameter.grad for parameter in self._trained], list(self._trained.values())
        while encoded:
            _, features, deep = encoded.pop()
            # A decoder with few layers leaves levels unused, and a merger may be all that trains.
            pairs = zip([features, *deep], [level.pop() for level in by_level], strict=False)
            if live := [pair for pair in pairs if pair[0].requires_grad]:
                outputs, given = zip(*live, strict=True)
                with torch.autograd.set_multithreading_enabled(False):
                    torch._foreach_add_(sums, torch.autograd.grad(outputs, views, given, materialize_grads=True))
        for parameter in self._trained:
            parameter.on_gradient(parameter)

    def _parts(self, clips: Sequence[Clip]) -> Iterator[tuple[tuple[Clip, Tensor], int]]:
        """Clips that fit a chunk, each with its frames, and its number of patches."""
        for clip in clips:
            patches = clip.medium.step_tokens * self._vision.patches_per_token
            length, frames = max(1, CHUNK_PATCHES // patches), self._pixels(clip).to(self._shard.dtype)
            by_step = frames.unflatten(0, (len(clip.steps), -1))
            for start in range(0, len(clip.steps), length):
                steps = clip.steps[start : start + length]
                yield (Clip(clip.medium, steps), by_step[start : start + length]), patches * len(steps)

    def _keeping_only_inputs(self, forward: Callable[..., Tensor], hidden: Tensor, **options: Any) -> Tensor:
        """A block would otherwise keep twenty times as much."""
        if not torch.is_grad_enabled() or not self._shard.blocks_train:
            return forward(hidden, **options)
        keys = self._dropout_keys

        def run(hidden: Tensor) -> Tensor:
            self._dropout_keys = keys
            return forward(hidden, **options)

        output: Tensor = checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=False)
        return output

    def _adapted(
        self, adapter: LowRank, down: Tensor, up: Tensor, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
    ) -> Tensor:
        (values,), keys = inputs, self._dropout_keys
        if adapter.dropout and keys is not None:
            patches = torch.arange(len(values) // len(keys), dtype=keys.dtype, device=keys.device)
            values = values * adapter.dropout_factors(values, (keys[:, None] * (2 * patches + 1)).flatten())
        return output + F.linear(F.linear(values, down), up) * adapter.scale


def as_patches(vision: Vision, steps: Tensor) -> Tensor:
    """A token's patches follow each other, and each is colours x frames x rows x columns. An image is repeated."""
    count, _, height, width, colours = steps.shape
    side = (vision.spatial_merge_size, vision.patch_size)
    shape = (count, vision.temporal_patch_size, height // vision.token_side, *side, width // vision.token_side, *side)
    cells = steps.expand(-1, vision.temporal_patch_size, -1, -1, -1).reshape(*shape, colours)
    return cells.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).flatten(5).flatten(0, 4)


def _replace_forward(module: nn.Module, forward: Callable[..., Tensor]) -> None:
    vars(module)["forward"] = forward


def _without_weights(vision: Vision, device: torch.device) -> nn.Module:
    with torch.device("meta"):
        module = _module(vision)
    # Only a module that is built on a real device computes its rotary frequencies.
    bare = _module(vision.model_copy(update={"depth": 0, "spatial_merge_size": 1, "deepstack_visual_indexes": None}))
    for name, buffer in bare.named_buffers():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer.to(device))
    return module


def _module(vision: Vision) -> nn.Module:
    from transformers import AttentionInterface

    package, config_class, module_class = vision.generation.classes
    modeling = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    keys = vision.model_dump(include=_CONFIG_KEYS, exclude_none=True)
    if vision.family == "qwen2_vl":
        keys |= {"embed_dim": vision.hidden_size, "hidden_size": vision.out_hidden_size}
        keys["mlp_ratio"] = vision.intermediate_size // vision.hidden_size
    config = getattr(modeling, config_class)(**{"deepstack_visual_indexes": (), **keys})
    module: nn.Module = getattr(modeling, module_class)(config)
    AttentionInterface.register(ATTENTION, _attention)
    config._attn_implementation = ATTENTION  # only now, or transformers would look for the package flash-attn
    return module


def _attention(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *, cu_seq_lens_q: Tensor, max_length_q: int, **unused: Any
) -> tuple[Tensor, None]:
    query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
    return attend_both_ways(query, key, value, cu_seq_lens_q, int(max_length_q)), None
