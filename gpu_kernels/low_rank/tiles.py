"""Each pass's tiles, by the most hidden values that one of its programs holds, and its grid."""

from typing import Any, NamedTuple

import torch

from ..launch import launch


class Tiles(NamedTuple):
    tokens: int
    features: int
    warps: int
    stages: int
    load: int  # the programs to aim at, for each multiprocessor


class Grid(NamedTuple):
    """A launch, but for its tensors. The host limits small micro-batches, so each is worked out once for all layers."""

    programs: int
    counts: tuple[int, ...]
    constants: tuple[object, ...]
    tiles: Tiles
    term_size: int = 0  # what each program stores, where they share sums

    def launch(self, kernel: Any, *tensors: torch.Tensor | None) -> None:
        launch(kernel, self.programs, tensors, self.counts, self.constants, self.tiles.warps, self.tiles.stages)


# Measured on an H200, with Llama-3-8B's layers and 8,192 tokens.
HOPPER = {
    "narrow": {32: Tiles(64, 128, 4, 3, 3), 64: Tiles(64, 64, 4, 4, 3), 128: Tiles(128, 64, 8, 5, 1)},
    "narrow_masked": {32: Tiles(64, 128, 4, 3, 8), 64: Tiles(64, 64, 4, 4, 4), 128: Tiles(64, 64, 4, 3, 3)},
    "widen": {32: Tiles(64, 128, 4, 3, 24), 64: Tiles(128, 128, 8, 3, 4), 128: Tiles(128, 64, 8, 3, 4)},
    "widen_adding": {32: Tiles(64, 128, 4, 3, 24), 128: Tiles(128, 128, 8, 3, 4)},
    "widen_masked": {
        48: Tiles(64, 128, 4, 3, 12),
        256: Tiles(128, 64, 4, 3, 4),
        384: Tiles(128, 32, 8, 3, 4),
        512: Tiles(64, 64, 4, 2, 4),
    },
    "gradients": {32: Tiles(128, 64, 4, 4, 2), 64: Tiles(128, 128, 8, 3, 1), 128: Tiles(64, 128, 8, 5, 1)},
}
# Each must fit the 99 kB of shared memory that some cards have.
_NARROW = {32: Tiles(64, 128, 4, 3, 4), 128: Tiles(64, 64, 4, 3, 4)}
_WIDEN = {32: Tiles(64, 128, 4, 3, 8), 128: Tiles(64, 64, 4, 3, 8), 512: Tiles(32, 32, 4, 2, 8)}
OTHERS = {
    "narrow": _NARROW,
    "narrow_masked": _NARROW,
    "widen": _WIDEN,
    "widen_adding": _WIDEN,
    "widen_masked": _WIDEN,
    "gradients": {32: Tiles(128, 64, 4, 4, 2), 128: Tiles(64, 64, 4, 3, 2)},
}


def tiles_for(device: torch.device, kind: str, hidden: int) -> Tiles:
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return next(tiles for most, tiles in (HOPPER if hopper else OTHERS)[kind].items() if hidden <= most)
