"""Decides, from what all nodes see in their folders, which checkpoint a run resumes from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..checkpoints_tools.hf_writer import holds_weights
from ..checkpoints_tools.shard_reader import describe_lacking
from ..errors import UserError
from .checkpoint_folders import Sighting, sight, survey
from .settings import Settings

_START_OVER = "choose another output_dir, or set `overwrite_output_dir: true` to start at step 0"


@dataclass(frozen=True)
class Checkpoint:
    """One save, over the folders of all nodes."""

    sightings: Sequence[Sighting]

    @property
    def first(self) -> Sighting:
        return self.sightings[0]

    @property
    def age(self) -> tuple[int, int]:
        """Larger for one that was written later."""
        return self.first.attempt, self.first.step

    @property
    def lacking(self) -> dict[str, str]:
        everywhere = self.sightings
        return {file: piece for file, piece in self.first.lacking.items() if all(file in s.lacking for s in everywhere)}

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be resumed from."""
        if self.lacking:
            nodes = ", ".join(map(str, sorted({sighting.node for sighting in self.sightings})))
            return (
                f"{self.first.path}, seen on node {nodes}, is not whole: {describe_lacking(self.lacking)} is missing "
                "or cut off on every node. Copy it, from the node that wrote it, into that folder on any node."
            )
        if not self.first.has_optimizer:
            return (
                f"{self.first.path} was saved with `save_only_model`, and has no optimizer state. To train its weights "
                "from step 0, give it as model_name_or_path."
            )
        return None


@dataclass(frozen=True)
class Choice:
    in_output: list[Checkpoint]  # the newest first
    resumed: Checkpoint | None
    notices: list[str]


def look_around(settings: Settings, node: int) -> dict[str, Any]:
    """What one node sees, as JSON."""
    named = settings.resume_path
    try:
        return {
            "in_output": [asdict(sighting) for sighting in survey(settings.output_path, node)],
            "named": [asdict(sight(named, node))] if named and named.exists() else [],
            "holds_model": holds_weights(settings.output_path),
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
    # One that no node has committed counts if it is whole. Otherwise it is a save that a kill cut short.
    saves = map(Checkpoint, by_save.values())
    counted = [save for save in saves if not save.lacking or not all(found.staged for found in save.sightings)]
    in_output = sorted(counted, key=lambda save: save.age, reverse=True)

    if settings.resume_path:
        return Choice(in_output, _named(settings.resume_path, named, seen), [])
    if settings.overwrite_output_dir and not settings.resume_from_checkpoint:
        hint = "`overwrite_output_dir` starts at step 0. `resume_from_checkpoint: true` would continue from"
        return Choice(in_output, None, [f"{hint} {save.first.path}." for save in in_output if not save.obstacle][:1])
    resumed, notices = _newest_usable(in_output, [sighting for sighting in seen if sighting.problem])
    if resumed is None and settings.resume_from_checkpoint:
        raise UserError(f"resume_from_checkpoint is true, but {settings.output_dir} has no checkpoint. Remove the key.")
    if resumed is None and views[0]["holds_model"]:
        raise UserError(f"{settings.output_path} already holds a model, and no checkpoint to resume: {_START_OVER}.")
    return Choice(in_output, resumed, notices)


def _named(path: Path, named: Sequence[Sighting], in_output: Sequence[Sighting]) -> Checkpoint:
    readable = [sighting for sighting in named if not sighting.problem]
    if not readable:
        absent = f"resume_from_checkpoint {path} is not a folder on any node. Check the path."
        raise UserError(named[0].problem if named else absent)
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


def _newest_usable(saves: Sequence[Checkpoint], unreadable: Sequence[Sighting]) -> tuple[Checkpoint | None, list[str]]:
    """Also says why each that seems later was passed over."""
    chosen = next((save for save in saves if not save.obstacle), None)
    reasons = []
    for save in saves:
        if chosen is None or save.age > chosen.age:
            reasons.append(str(save.obstacle))
        elif save.first.step > chosen.first.step:
            reasons.append(f"{save.first.path} is from an earlier run in this folder.")
    later = (found for found in unreadable if chosen is None or found.step > chosen.first.step)
    reasons += [str(found.problem) for found in sorted(later, key=lambda found: -found.step)]
    if chosen is None and reasons:
        raise UserError(f"The run in output_dir cannot be resumed. {reasons[0]} Otherwise {_START_OVER}.")
    return chosen, [f"Passing over a checkpoint: {reason}" for reason in dict.fromkeys(reasons)]
