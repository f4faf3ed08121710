"""`shardline train`: as the launcher of a node, or as one of its ranks."""

import os
import sys
import traceback
from collections.abc import Sequence

import torch

from ..errors import UserError
from ..training.keys import read_settings
from ..training.loop import train
from ..training.settings import Settings
from ..training.start import check_on_one_node
from ..training.world import is_launched
from .arguments import read_job
from .launcher import Placement, configure_torch, launch, read_placement


def run_train(arguments: Sequence[str], worker_command: Sequence[str]) -> None:
    settings, notices = read_settings(read_job(arguments))
    configure_torch()
    model_ranks = (settings.tensor_model_parallel_size or 1) * (settings.stages or 1)
    if is_launched():
        _train_as_one_of_many(settings, notices)
    elif (placement := read_placement(settings.use_cpu, model_ranks)).nodes * placement.ranks_per_node == 1:
        _train(settings, notices)
    else:
        _check_before_launch(settings, placement)
        launch(placement, [*worker_command, *arguments])


def _check_before_launch(settings: Settings, placement: Placement) -> None:
    """The ranks check all this again. Here a mistake is reported once, and without torchrun's traceback.

    Several nodes skip it: the others would wait for the one that never came, and not learn why.
    """
    if placement.nodes == 1:
        check_on_one_node(settings, placement.ranks_per_node)


def _train(settings: Settings, notices: Sequence[str]) -> None:
    try:
        train(settings, notices)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The GPU is out of memory. Raise recompute_layers, lower micro_batch_tokens, or add GPUs.\n{error}"
        ) from None


def _train_as_one_of_many(settings: Settings, notices: Sequence[str]) -> None:
    try:
        _train(settings, notices)
        return
    except UserError as error:
        sys.stderr.write(f"shardline: error (rank {os.environ['RANK']}): {error}\n")
    except Exception:
        traceback.print_exc()
    # An orderly exit would wait for transfers that the other ranks will never finish.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
