"""Writes checkpoints while training goes on.

Ranks write into a hidden folder. Once all have, each keeper adds the manifest; once all keepers have, they rename the
folder; and only then are older checkpoints removed. So a kill at any moment leaves a whole checkpoint.
"""

import functools
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checkpoints_tools.manifest import MANIFEST, Manifest, write_manifest
from ..checkpoints_tools.owned_folder import sync, sync_folder
from ..checkpoints_tools.shard_writer import PlannedFile, write_shard_files
from ..checkpoints_tools.weights import Kind, SourceTensor, dtype_name, in_bands
from ..errors import UserError
from ..parallel.control import Control
from ..parallel.shards import Piece
from .checkpoint_folders import checkpoint_name, commit, remove_older, staging_folder
from .engine import Held
from .host_memory import spare_bytes
from .output import Output, writing
from .saved_state import SavedState
from .world import World

SNAPSHOT_SHARE = 0.8  # of the spare host memory; a larger snapshot is not taken


@dataclass(frozen=True)
class Contents:
    """What is the same in all of a run's checkpoints."""

    family: str
    tensors: Mapping[str, SourceTensor]
    dtype: torch.dtype  # of the pieces
    held: Sequence[Held]  # this rank's pieces, as views of the engine's tensors


class Saver:
    """All ranks build it, and call its methods, together."""

    def __init__(
        self, world: World, output: Output, contents: Contents, earlier: Sequence[tuple[int, int]], limit: int | None
    ) -> None:
        """`earlier` are the whole checkpoints in the folders, as attempts and steps."""
        self._world, self._output, self._contents = world, output, contents
        self._whole, self._limit = sorted(earlier), limit
        self._background = Control()  # a group of its own, as its messages cross those of the steps
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[str] | None = None

    def save(self, state: SavedState, files: Mapping[str, bytes]) -> None:
        """Returns once the engine's tensors may change again. The last save must be finished."""
        assert self._pending is None
        held = self._contents.held
        in_background = sum(value.nbytes for _, _, value in held) <= SNAPSHOT_SHARE * spare_bytes(
            self._world.local_size
        )
        if in_background:
            held = [Held(kind, piece, value.to("cpu", copy=True)) for kind, piece, value in held]
        written = self._thread.submit(self._write_pieces, state.step, held)
        self._pending = self._thread.submit(self._commit, written.result, state.model_dump(mode="json"), files)
        if not in_background:
            written.exception()

    def finish(self, wait: bool) -> list[str]:
        """Says which save has ended, if one has. A failure on any rank is raised on all, at the same step."""
        pending = self._pending
        if pending is None:
            return []
        crashed = pending.done() and not isinstance(pending.exception(), UserError | None)
        if not wait and not crashed and not all(self._world.control.gather(pending.done())):
            return []
        self._pending = None
        return [f"Saved {pending.result()}"]

    def _write_pieces(self, step: int, held: Sequence[Held]) -> dict[str, Any]:
        folder, rank = staging_folder(self._output.path, step), self._background.rank
        values = {
            (band, kind): value[band.slices_in(piece)] for kind, piece, value in held for band in in_bands([piece])
        }
        files = [
            PlannedFile(f"{kind}-rank{rank}.safetensors", kind, [band for band, its in values if its == kind])
            for kind in dict.fromkeys(kind for _, kind in values)
        ]

        def read(band: Piece, kind: Kind) -> Tensor:
            if values[band, kind].is_cuda:  # a new thread starts on GPU 0, where every rank would open a context
                torch.cuda.set_device(values[band, kind].device)
            return values[band, kind]

        folder.mkdir(exist_ok=True)
        described = write_shard_files(folder, files, read, lambda name: self._contents.dtype)
        for name in described:
            sync(folder / name)
        return {name: file.model_dump(mode="json") for name, file in described.items()}

    def _commit(self, written: Callable[[], dict[str, Any]], state: dict[str, Any], files: Mapping[str, bytes]) -> str:
        control, kept, step = self._background, self._output.kept, state["step"]
        name, folder = str(self._output.path / checkpoint_name(step)), staging_folder(self._output.path, step)
        failing = functools.partial(writing, name)
        try:
            with control.together(), failing():
                own = written()
            shard_files, other_files = zip(*control.gather([own, list(files) if kept else []]), strict=True)
            state = control.share(state)  # the ranks' clocks differ
            with control.together(), failing():
                if kept:
                    for file_name, content in files.items():
                        (folder / file_name).write_bytes(content)
                    sync_folder(folder)
                    write_manifest(folder, self._manifest(shard_files, other_files, state))
                    for path in (folder / MANIFEST, folder, folder.parent):
                        sync(path)
        except UserError as error:
            if kept:
                shutil.rmtree(folder, ignore_errors=True)
            last = f" The checkpoint of step {self._whole[-1][1]} is intact." if self._whole else ""
            raise UserError(f"{error}{last}") from None
        with control.together(), failing():
            if kept:
                commit(kept, step)
        self._whole = [*(age for age in self._whole if age[1] != step), (state["attempt"], step)]
        with control.together(), failing():
            if kept and self._limit and len(self._whole) >= self._limit:
                remove_older(kept, *self._whole[-self._limit])
        return name

    def _manifest(
        self, shard_files: Sequence[dict[str, Any]], other_files: Sequence[list[str]], state: dict[str, Any]
    ) -> Manifest:
        contents = self._contents
        return Manifest.model_validate(
            {
                "model_family": contents.family,
                "tensors": contents.tensors,
                "piece_dtype": dtype_name(contents.dtype),
                "files": {name: file for files in shard_files for name, file in files.items()},
                "other_files": sorted({name for names in other_files for name in names}),
                "training": state,
            }
        )
