"""The checkpoints in one output folder: finding, committing and removing them. No rank talks to another here."""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from ..checkpoints_tools.manifest import MANIFEST, Manifest, read_manifest
from ..checkpoints_tools.owned_folder import WORK_FOLDER, OwnedFolder, sync
from ..checkpoints_tools.shard_reader import ShardReader
from ..errors import UserError, describe_invalid
from .saved_state import SavedState

_NAME = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True)
class Sighting:
    """One node's folder of a checkpoint."""

    node: int
    path: str
    step: int
    staged: bool = False  # written in full, and not yet renamed to `path`
    problem: str | None = None  # why it cannot be read. The fields below then mean nothing
    sha256: str = ""
    attempt: int = 0
    family: str = ""
    has_optimizer: bool = False
    lacking: dict[str, str] = field(default_factory=dict)


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def staging_folder(output: Path, step: int) -> Path:
    return output / WORK_FOLDER / checkpoint_name(step)


def survey(output: Path, node: int) -> list[Sighting]:
    """Changes nothing."""
    # A folder without tensors is what remains of a checkpoint that the user put files into.
    committed = {
        folder: step
        for folder, step in _numbered_folders(output).items()
        if any(any(folder.glob(pattern)) for pattern in (MANIFEST, "*.safetensors", "*.bin", "*.pt", "global_step*"))
    }
    staged = (sight(folder, node, step, output) for folder, step in _numbered_folders(output / WORK_FOLDER).items())
    return [
        *(sight(folder, node, step) for folder, step in committed.items()),
        *(found for found in staged if not found.problem),
    ]


def sight(folder: Path, node: int, step: int = 0, staged_for: Path | None = None) -> Sighting:
    path, staged = str(staged_for / folder.name if staged_for else folder), staged_for is not None
    try:
        manifest, state = read_checkpoint(folder)
    except UserError as error:
        return Sighting(node, path, step, staged, problem=str(error))
    lacking, has_optimizer = ShardReader(manifest, [folder]).lacking(manifest.kinds), len(manifest.kinds) > 1
    return Sighting(
        node,
        path,
        state.step,
        staged,
        None,
        manifest.sha256,
        state.attempt,
        manifest.model_family,
        has_optimizer,
        lacking,
    )


def read_checkpoint(folder: Path) -> tuple[Manifest, SavedState]:
    as_model = "To train its weights from step 0, give it as model_name_or_path."
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} has no {MANIFEST}, so it is not a checkpoint of Shardline's. {as_model}")
    manifest = read_manifest(folder)
    if manifest.training is None:
        raise UserError(f"{folder} holds a converted model, and no run to resume. {as_model}")
    try:
        return manifest, SavedState.model_validate(manifest.training)
    except ValidationError as error:
        raise UserError(f"{folder / MANIFEST} is damaged:\n{describe_invalid(error)}") from None


def commit(output: OwnedFolder, step: int) -> None:
    """Gives a staged checkpoint its name. If this is cut short, `recover` does it again."""
    target = output.path / checkpoint_name(step)
    _remove(output, target)
    if os.path.lexists(target):
        output.set_aside(target.name)
    staging_folder(output.path, step).rename(target)
    sync(output.path)


def recover(output: OwnedFolder, counted: Collection[str]) -> None:
    """After a kill: commits the staged checkpoints that count, by their checksums, and deletes what else was left."""
    for folder, step in _numbered_folders(output.work).items():
        if sight(folder, node=0).sha256 in counted:
            commit(output, step)
        else:
            shutil.rmtree(folder)
    shutil.rmtree(output.work / "removing", ignore_errors=True)


def remove_older(output: OwnedFolder, attempt: int, step: int) -> None:
    for folder in _numbered_folders(output.path):
        found = sight(folder, node=0)
        if folder.name == checkpoint_name(found.step) and (found.attempt, found.step) < (attempt, step):
            _remove(output, folder)


def _remove(output: OwnedFolder, folder: Path) -> None:
    """Only the files that a run wrote there, by its manifest. A link, or anything else in the folder, stays."""
    try:
        manifest, _ = read_checkpoint(folder)
    except UserError:
        return
    if folder.is_symlink() or not manifest.other_files:
        return
    own = [MANIFEST, *manifest.files, *manifest.other_files]
    removing = output.work / "removing"
    if {path.name for path in folder.iterdir()} <= set(own):
        folder.rename(removing)  # so that a kill leaves no half of it under its name
        shutil.rmtree(removing)
        return
    for name in own:
        with suppress(FileNotFoundError):
            (folder / name).unlink()


def _numbered_folders(parent: Path) -> dict[Path, int]:
    matches = ((path, _NAME.fullmatch(path.name)) for path in sorted(parent.glob("checkpoint-*")))
    return {path: int(match[1]) for path, match in matches if match and path.is_dir()}
