"""At which steps a run saves, and whether its disks can take that."""

import shutil

from rich.filesize import decimal

from ...parallel.comm.control import Control
from ..config.learning_rate import count_of
from ..config.settings import CheckpointKeys
from .output import Output


def save_steps(settings: CheckpointKeys, steps: int, steps_per_epoch: int) -> list[int]:
    """Counted from 1. The last step is always one, unless nothing is saved."""
    if settings.save_strategy == "no":
        return []
    intervals = {"steps": count_of(settings.save_steps, steps), "epoch": steps_per_epoch, "best": 0}
    interval = intervals[settings.save_strategy]
    return [*range(interval, steps, interval), steps] if interval > 0 else [steps]


def why_no_room(output: Output, control: Control, own_bytes: int, export_bytes: int, checkpoints: int) -> str | None:
    """Why some folder cannot take so many more checkpoints, and node 0's the model too. The same on all ranks."""
    sizes, reason = control.gather(own_bytes), output.obstacle
    if output.kept:
        one = sum(size for size, keeper in zip(sizes, output.keepers, strict=True) if keeper == control.rank)
        spare = shutil.disk_usage(output.path).free - (export_bytes if control.rank == 0 else 0)
        if one * checkpoints > spare:
            reason = (
                f"a checkpoint takes {decimal(one)} of {output.path} on the node of rank {control.rank}, which "
                f"has {decimal(max(0, spare))} to spare"
            )
    return next(filter(None, control.gather(reason)), None)
