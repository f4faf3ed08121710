"""At which steps a run saves, and whether its disks can take that."""

import shutil
from collections.abc import Sequence

from ..errors import UserError
from ..parallel.control import Control
from .learning_rate import count_of
from .output import Output
from .settings import Settings

_SAVE_KEYS = {"save_strategy", "save_steps", "save_total_limit", "save_only_model"}


def save_steps(settings: Settings, steps: int, steps_per_epoch: int) -> list[int]:
    """Counted from 1. The last step is always one, unless nothing is saved."""
    if settings.save_strategy == "no":
        return []
    interval = steps_per_epoch if settings.save_strategy == "epoch" else count_of(settings.save_steps, steps)
    return [*range(interval, steps, interval), steps] if interval > 0 else [steps]


def check_room(
    settings: Settings, output: Output, control: Control, own_bytes: int, export_bytes: int, saves: int, earlier: int
) -> tuple[bool, list[str]]:
    """Whether to save, and warnings. `saves` are to come, and `earlier` ones are on disk."""
    sizes = control.gather(own_bytes)
    limit = settings.checkpoints_kept
    most_at_once = saves if limit is None else min(saves, max(1, limit + 1 - earlier))
    obstacle, warning = output.obstacle, None
    if output.kept:
        one = sum(size for size, keeper in zip(sizes, output.keepers, strict=True) if keeper == control.rank)
        free = shutil.disk_usage(output.path).free - (export_bytes if control.rank == 0 else 0)
        room = (
            f"a checkpoint takes {one / 1e9:,.1f} GB in {output.path} on rank {control.rank}'s node, which has "
            f"{free / 1e9:,.1f} GB to spare"
        )
        if one > free:
            obstacle = room
        elif one * most_at_once > free:
            warning = (
                f"Warning: {room}, and the run will hold {most_at_once} more. Make room, or lower save_total_limit."
            )
    obstacles, warnings = zip(*control.gather([obstacle, warning]), strict=True)
    if (obstacle := _first(obstacles)) is None:
        return True, [found for found in [_first(warnings)] if found]
    if _SAVE_KEYS & settings.model_fields_set:
        raise UserError(f"No checkpoint can be saved: {obstacle}. Put that right, or set `save_strategy: no`.")
    return False, [f"Warning: NO CHECKPOINTS will be saved, so this run cannot be resumed: {obstacle}."]


def _first(messages: Sequence[str | None]) -> str | None:
    return next(filter(None, messages), None)
