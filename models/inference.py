"""The logits of a model of any size on one CPU, through the decoder that trains."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..parallel.comm.group import Group
from ..parallel.offload.activations import ActivationOffload
from ..parallel.shards import PieceReader
from .architecture import Architecture
from .decoder import DecoderPass, Final, Recomputed
from .micro_batch import MicroBatch
from .shards import shard_model

READ_ELEMENTS = 2**25


@torch.no_grad()
def stream_logits(
    architecture: Architecture, read: PieceReader, ids: NDArray[np.int32], on_progress: Callable[[int, int], None]
) -> Tensor:
    """In fp32. The embedding, each layer and the head are a stage of their own, and one is in memory at a time."""
    stages = shard_model(replace(architecture, vision=None), [0, *[1] * architecture.layers, 0], tp=1).values()
    cpu = torch.device("cpu")
    batch, alone = MicroBatch.of([ids], len(ids), cpu), Group((0,), 0, None)
    done, total = 0, 4 * sum(parameter.size for stage in stages for parameter in stage.parameters())
    logits: list[Tensor] = []

    def keep_logits(final: Final) -> None:
        logits.append(final.head.logits(final.hidden, final.split))

    activation = None
    for stage in stages:
        for parameter in stage.parameters():
            parameter.data = torch.empty(parameter.shape)
            for piece, rows in parameter.placed_pieces():
                for band in piece.bands(READ_ELEMENTS):
                    parameter.data[rows][band.slices_in(piece)] = read(band)
        decoder = DecoderPass(stage, batch, alone, alone, keep_logits, Recomputed(), 0, ActivationOffload(cpu))
        activation = decoder.forward(activation)
        for parameter in stage.parameters():
            done += parameter.data.nbytes
            del parameter.data
        on_progress(done, total)
    return logits[0]
