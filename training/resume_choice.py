"""Decides, from what all nodes see in their folders, which checkpoint a run resumes from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..checkpoints_tools.hf_writer import holds_weights
from ..checkpoints_tools.shard_reader import describe_lacking
from ..errors import UserError
from .checkpoint_folders import AS_MODEL, Sighting, read_export_note, sight, survey
from .restarts import Launch, Launchers, continued_launch, own_launchers, read_launch_note
from .saved_state import Origin
from .settings import Settings

_START_OVER = "choose another output_dir, or set `overwrite_output_dir: true` to start at step 0"


@dataclass(frozen=True)
class Checkpoint:
    """One save, over the folders of all nodes."""

    sightings: Sequence[Sighting]

    @property
    def first(self) -> Sighting:
        return self.sightings[0]

    def folders_on(self, node: int) -> list[Path]:
        return [Path(found.path) for found in self.sightings if found.node == node and Path(found.path).is_dir()]

    @property
    def age(self) -> tuple[int, int]:
        """Larger for one that was written later."""
        return self.first.attempt, self.first.step

    @property
    def lacking(self) -> dict[str, str]:
        everywhere = self.sightings
        return {file: piece for file, piece in self.first.lacking.items() if all(file in s.lacking for s in everywhere)}

    @property
    def counts(self) -> bool:
        """One that no node has committed counts only if it is whole."""
        return not self.lacking or not all(found.staged for found in self.sightings)

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be resumed from."""
        if self.lacking:
            nodes = ", ".join(map(str, sorted({sighting.node for sighting in self.sightings})))
            return (
                f"{self.first.path}, seen on node {nodes}, is not whole: {describe_lacking(self.lacking)} is missing "
                "or cut off there. Copy it, from the node that wrote it, into that folder."
            )
        if not self.first.has_optimizer:
            return f"{self.first.path} was saved with `save_only_model`, and has no optimizer state. {AS_MODEL}"
        return None


@dataclass(frozen=True)
class Choice:
    in_output: list[Checkpoint]  # the newest first
    resumed: Checkpoint | None
    attempt: int  # of this start
    notices: list[str]
    launch: Launch  # that this start is part of


def look_around(settings: Settings, node: int) -> dict[str, Any]:
    """What one node sees, as JSON."""
    named = settings.resume_path
    try:
        return {
            "in_output": [asdict(sighting) for sighting in survey(settings.output_path, node)],
            "named": [asdict(sight(named, node))] if named and named.exists() else [],
            "launchers": own_launchers(),
            "launch": read_launch_note(settings.output_path),
            "holds_model": holds_weights(settings.output_path),
            "export": read_export_note(settings.output_path) if holds_weights(settings.output_path) else None,
        }
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Put that right, or choose another.") from None


def choose_checkpoint(settings: Settings, views: Sequence[dict[str, Any]]) -> Choice:
    """`views` are the nodes' `look_around`, that of the node which exports first."""
    seen, named = ([Sighting(**found) for view in views for found in view[key]] for key in ("in_output", "named"))
    by_save: defaultdict[str, list[Sighting]] = defaultdict(list)
    for sighting in seen:
        if not sighting.problem:
            by_save[sighting.sha256].append(sighting)
    saves = sorted(map(Checkpoint, by_save.values()), key=lambda save: save.age, reverse=True)
    in_output = [save for save in saves if save.counts]
    exports = [Origin(**view["export"]) for view in views if view["export"]]
    attempts = [*(found.attempt for found in [*seen, *named]), *(export.attempt for export in exports)]
    launchers = [Launchers(*view["launchers"]) for view in views]
    continued = continued_launch((Launch(**view["launch"]) for view in views if view["launch"]), launchers)
    attempt = max(1 + max(attempts, default=0), continued.first_attempt if continued else 0)
    first_attempt = continued.first_attempt if continued else attempt
    launch = Launch(launchers=[name for each in launchers for name in each.present], first_attempt=first_attempt)

    resumed = None
    if own_saves := [save for save in in_output if save.first.attempt >= first_attempt]:
        resumed, notices = _newest_usable(own_saves, [], f"start the command yourself, and {_START_OVER}")
    elif settings.resume_path:
        resumed, notices = _named(settings.resume_path, named, seen), []
    elif settings.overwrite_output_dir and not settings.resume_from_checkpoint:
        hint = "`overwrite_output_dir` starts at step 0. `resume_from_checkpoint: true` would continue from"
        notices = [f"{hint} {save.first.path}." for save in in_output if not save.obstacle][:1]
    else:
        resumed, notices = _newest_usable(in_output, [sighting for sighting in seen if sighting.problem], _START_OVER)
        _check_nothing_is_lost(settings, resumed, exports, views[0]["holds_model"])
    notices += [
        f"A save of {save.first.path} was cut short, unless a node that is not in this job has the rest of it."
        for save in saves
        if not save.counts
    ]
    return Choice(in_output, resumed, attempt, notices, launch)


def _check_nothing_is_lost(
    settings: Settings, resumed: Checkpoint | None, exports: Sequence[Origin], holds_model: bool
) -> None:
    if resumed is None:
        if settings.resume_from_checkpoint:
            raise UserError(f"resume_from_checkpoint is true, but {settings.output_dir} has no checkpoint. Remove it.")
        if holds_model:
            raise UserError(f"{settings.output_path} already holds a model, and no checkpoint: {_START_OVER}.")
    elif any(export.run != resumed.first.run and export.attempt > resumed.first.attempt for export in exports):
        raise UserError(
            f"{settings.output_path} holds the model of a later run than that of {resumed.first.path}. To replace it, "
            f"name that checkpoint in resume_from_checkpoint. Otherwise {_START_OVER}."
        )


def _named(path: Path, named: Sequence[Sighting], in_output: Sequence[Sighting]) -> Checkpoint:
    readable = [sighting for sighting in named if not sighting.problem]
    if not readable:
        absent = f"resume_from_checkpoint {path} is not a folder on any node. Check the path."
        raise UserError(str(named[0].problem) if named else absent)
    for other in readable:
        if other.sha256 != readable[0].sha256:
            raise UserError(
                f"resume_from_checkpoint is one save on node {readable[0].node} ({readable[0].path}) and another on "
                f"node {other.node} ({other.path}). Give every node the same checkpoint."
            )
    checkpoint = Checkpoint([*readable, *(found for found in in_output if found.sha256 == readable[0].sha256)])
    if checkpoint.obstacle:
        raise UserError(checkpoint.obstacle)
    return checkpoint


def _newest_usable(
    saves: Sequence[Checkpoint], unreadable: Sequence[Sighting], otherwise: str
) -> tuple[Checkpoint | None, list[str]]:
    """Of the latest run. Also says why each that seems later was passed over."""
    chosen = next((save for save in saves if not save.obstacle and save.first.run == saves[0].first.run), None)
    reasons = []
    for save in saves:
        if chosen is None or save.age > chosen.age:
            reasons += [save.obstacle] if save.obstacle else []
        elif save.first.step > chosen.first.step:
            reasons.append(f"{save.first.path} is from an earlier run in this folder.")
    later = (found for found in unreadable if chosen is None or found.step > chosen.first.step)
    reasons += [str(found.problem) for found in sorted(later, key=lambda found: -found.step)]
    if chosen is None and reasons:
        raise UserError(f"The run in output_dir cannot be resumed. {reasons[0]} Otherwise {otherwise}.")
    return chosen, [f"Passing over a checkpoint: {reason}" for reason in dict.fromkeys(reasons)]
