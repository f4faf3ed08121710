"""Writes checkpoints while training goes on.

Ranks write into a hidden folder. Once all have, each keeper adds the manifest; once all keepers have, they rename the
folder; and only then are older checkpoints removed. So a kill at any moment leaves a whole checkpoint.
"""

import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoints_tools.owned_folder import sync, sync_folder
from ...checkpoints_tools.shards.manifest import MANIFEST, Manifest, type_of_pieces, write_manifest
from ...checkpoints_tools.shards.writer import Share, write_shard_files
from ...checkpoints_tools.weights import Kind, SourceTensor, in_bands
from ...errors import UserError
from ...parallel.comm.control import Control
from ...parallel.shards import Piece
from ...runtime.host import spare_bytes
from ...runtime.world import World
from ..engine.engine import Held
from .folders import checkpoint_name, commit, discard_staged, remove_older, staging_folder
from .log_file import LOG_FILE
from .output import Output, writing
from .replacing import Result, Worth
from .saved_state import Origin, SavedState
from .spool import Spool

SNAPSHOT_SHARE = 0.8  # of the spare host memory; a larger snapshot is not taken


@dataclass(frozen=True)
class Contents:
    """What is the same in all of a run's checkpoints."""

    family: str
    tensors: Mapping[str, SourceTensor]
    model_files: Mapping[str, bytes]
    piece_dtype: str | None  # as in the manifest
    held: Sequence[Held]  # this rank's pieces, as views of the engine's tensors
    spool: Spool  # and those that it carries
    worth: Worth

    def dtype_of(self, name: str) -> torch.dtype:
        return type_of_pieces(self.tensors[name], self.piece_dtype)

    @property
    def own_bytes(self) -> int:
        pieces = [*(piece for _, piece, _ in self.held), *self.spool.bands]
        return sum(piece.size * self.dtype_of(piece.name).itemsize for piece in pieces)


class Saver:
    """All ranks build it, and call its methods, together."""

    def __init__(
        self, world: World, output: Output, contents: Contents, earlier: Sequence[tuple[int, int]], limit: int | None
    ) -> None:
        """`earlier` are the whole checkpoints in the folders, as attempts and steps."""
        self._world, self._output, self._contents = world, output, contents
        self._whole, self._limit = sorted(earlier), limit
        self._best_step: int | None = None
        self._protected = list(output.earlier.checkpoints)
        self.saved_step: int | None = None  # the last that it has committed
        self._background = Control(world.timeout)  # a group of its own, as its messages cross those of the steps
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[list[str]] | None = None

    def save(self, state: SavedState, reports: Mapping[str, bytes], best_step: int | None) -> None:
        """Returns once the engine's tensors may change again. The last save must be finished.

        The checkpoint of `best_step` outlives the limit.
        """
        assert self._pending is None
        self._best_step = best_step
        folder, held = staging_folder(self._output.path, state.origin.attempt, state.step), self._contents.held
        snapshot_bytes = sum(value.nbytes for _, _, value in held)
        in_background = snapshot_bytes <= SNAPSHOT_SHARE * spare_bytes(self._world.local_size)
        if in_background:
            held = [Held(kind, piece, value.to("cpu", copy=True)) for kind, piece, value in held]
        written = self._thread.submit(self._write_pieces, folder, held)
        values = state.model_dump(mode="json")  # now, as the history goes on changing
        self._pending = self._thread.submit(self._commit, folder, written.result, values, reports)
        if not in_background:
            written.exception()
        self._world.control.gather(None)  # or the others would wait for a slow disk within the next step's timeout

    def finish(self, wait: bool) -> list[str]:
        """Says how a save has ended, if one has. A failure on any rank is raised on all, at the same step."""
        pending = self._pending
        if pending is None:
            return []
        crashed = pending.done() and not isinstance(pending.exception(), UserError | None)
        if not wait and not crashed and not all(self._world.control.gather(pending.done())):
            return []
        self._pending = None
        return pending.result()

    def finish_run(self, model: Result) -> list[str]:
        """Once it is on disk, checkpoints that waited for it fall under the limit."""
        self._protected = self._not_giving_way(model)
        return self._keep_to_the_limit() if self.saved_step is not None else []

    def _not_giving_way(self, new: Result) -> list[Result]:
        return [old for old in self._protected if not self._output.earlier.gives_way(old, new)]

    def _write_pieces(self, folder: Path, held: Sequence[Held]) -> dict[str, Any]:
        values = {
            (band, kind): value[band.slices_in(piece)] for kind, piece, value in held for band in in_bands([piece])
        }
        contents, owner = self._contents, f"rank{self._background.rank}"
        kinds = dict.fromkeys(kind for _, kind in values)
        shares = [Share(owner, kind, [band for band, its in values if its == kind]) for kind in kinds]
        shares.append(Share("carried", "weights", contents.spool.bands))

        def read(band: Piece, kind: Kind) -> Tensor:
            value = values[band, kind] if (band, kind) in values else contents.spool.read(band)
            if value.is_cuda:  # a new thread starts on GPU 0, where every rank would open a context
                torch.cuda.set_device(value.device)
            return value.to(contents.dtype_of(band.name))

        folder.mkdir(exist_ok=True)
        described = write_shard_files(folder, shares, read, contents.dtype_of)
        for name in described:
            sync(folder / name)
        return {name: file.model_dump(mode="json") for name, file in described.items()}

    def _commit(
        self, folder: Path, written: Callable[[], dict[str, Any]], state: dict[str, Any], reports: Mapping[str, bytes]
    ) -> list[str]:
        control, kept, step = self._background, self._output.kept, state["step"]
        target = self._output.path / checkpoint_name(step)
        name, result = str(target), Result(Origin(**state["origin"]), step, self._contents.worth)
        protected = self._not_giving_way(result)
        try:
            with control.together(), writing(name):
                own = written()
            manifest = self._agree_on_manifest(own, state, reports)
            with control.together(), writing(name):
                if kept and manifest:
                    for file_name, content in {**self._contents.model_files, **reports}.items():
                        (folder / file_name).write_bytes(content)
                    sync_folder(folder)
                    if (log := kept.path / LOG_FILE).is_file():  # resuming takes the earlier lines from it
                        sync(log)
                    discard_staged(kept, but=folder)
                    # Before the manifest, with which a later start would finish the commit.
                    if target.is_dir() and any(old.step == step for old in protected):
                        reason = "it is a run's newest or best checkpoint, which this one may not replace"
                        kept.set_aside(target, reason)
                    write_manifest(folder, manifest)
                    for path in (folder / MANIFEST, folder, folder.parent):
                        sync(path)
        except UserError as error:
            if kept:
                shutil.rmtree(folder, ignore_errors=True)
            last = f" The checkpoint of step {self._whole[-1][1]} is intact." if self._whole else ""
            raise UserError(f"{error.cause}{last}", error.rank) from None
        with control.together(), writing(name):
            if kept:
                commit(kept, folder, step)
        self._whole = [*(age for age in self._whole if age[1] != step), (state["origin"]["attempt"], step)]
        self.saved_step, self._protected = step, [old for old in protected if old.step != step]
        return [f"Saved {name}", *self._keep_to_the_limit()]

    def _agree_on_manifest(
        self, own: dict[str, Any], state: dict[str, Any], reports: Mapping[str, bytes]
    ) -> Manifest | None:
        """On keepers. It vouches only for the model files that all nodes have alike."""
        contents, control = self._contents, self._background
        checksums = {name: zlib.crc32(content) for name, content in contents.model_files.items()}
        shard_files, model_files, report_names = zip(*control.gather([own, checksums, list(reports)]), strict=True)
        state = control.share(state)  # the ranks' clocks differ
        if not self._output.kept:
            return None
        values = {
            "model_family": contents.family,
            "tensors": contents.tensors,
            "piece_dtype": contents.piece_dtype,
            "files": {name: file for files in shard_files for name, file in files.items()},
            "model_files": dict(sorted(set.intersection(*(set(files.items()) for files in model_files)))),
            "removable_files": sorted({name for files in [*model_files, *report_names] for name in files}),
            "training": state,
        }
        return Manifest.model_validate(values)

    def _keep_to_the_limit(self) -> list[str]:
        """A failure here costs only room."""
        warning = None
        if self._output.kept and self._limit and len(self._whole) >= self._limit:
            spared = {*(old.step for old in self._protected), self._best_step or 0}
            try:
                remove_older(self._output.kept, self._whole[-self._limit :], spared)
            except OSError as error:
                warning = f"Warning: an old checkpoint stays, as {error.filename} cannot be removed ({error.strerror})."
        return list(filter(None, self._background.gather(warning)))
