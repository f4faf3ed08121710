"""Puts files into a user's folder: whole or not at all, and never at the cost of a file that is not Shardline's."""

import errno
import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import UserError
from .hf_folder import WEIGHT_ENTRIES
from .manifest import MANIFEST

WORK_FOLDER = ".shardline"
_ENTRIES = (*WEIGHT_ENTRIES, MANIFEST)  # what a reader opens first

Stamp = list[int] | None  # a file's size and time of change; None for one that keeps growing


class OwnedFolder:
    """One process at a time has it open. It remembers what Shardline wrote, and moves anything else out of the way."""

    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / WORK_FOLDER
        self.aside: Path | None = None  # where files were moved to, if any
        self.work.mkdir(parents=True, exist_ok=True)
        self._lock = (self.work / "lock").open("ab")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems have no locks, and are used without
            if error.errno in (errno.EAGAIN, errno.EACCES):
                self.close()
                raise UserError(
                    f"Another Shardline command is writing to {path}. Stop it, or choose another folder."
                ) from None
        self._written: dict[str, Stamp] = {}
        with suppress(FileNotFoundError, ValueError):
            self._written = dict(json.loads((self.work / "written.json").read_bytes()))

    def close(self) -> None:
        self._lock.close()

    @contextmanager
    def staging(self, replacing: Iterable[str] = ()) -> Iterator[Path]:
        """An empty folder, whose files are moved here once all are on disk. Those in `replacing` go then too."""
        staging = self.work / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            sync_folder(staging)
            names = sorted((path.name for path in staging.iterdir()), key=_ENTRIES.__contains__)
            # The old entry goes first and the new one comes last, so a kill never leaves a mixture that loads.
            for name in sorted({*names, *replacing}, key=_ENTRIES.__contains__, reverse=True):
                self._clear(name)
            self._remember({name: _stamp(staging / name) for name in names})
            for name in names:
                (staging / name).rename(self.path / name)
            sync(self.path)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def start_log(self, name: str, content: bytes) -> None:
        """A file that will be appended to."""
        self._clear(name)
        self._remember({name: None})
        (self.path / name).write_bytes(content)

    def set_aside(self, name: str) -> None:
        if self.aside is None or os.path.lexists(self.aside / name):
            candidates = (self.path / f"replaced-{number}" for number in itertools.count(1))
            self.aside = next(path for path in candidates if not os.path.lexists(path))
            self.aside.mkdir()
        (self.path / name).rename(self.aside / name)

    def _clear(self, name: str) -> None:
        path = self.path / name
        if not os.path.lexists(path):
            return
        plain_file = path.is_file() and not path.is_symlink()
        if plain_file and name in self._written and self._written[name] in (None, _stamp(path)):
            path.unlink()
        else:
            self.set_aside(name)

    def _remember(self, stamps: dict[str, Stamp]) -> None:
        self._written |= stamps
        (self.work / "written.new").write_text(json.dumps(self._written), encoding="utf-8")
        (self.work / "written.new").replace(self.work / "written.json")


@contextmanager
def new_folder(path: Path, needed_bytes: int) -> Iterator[Path]:
    """Gives a staging folder for `path`, which must be absent or empty. A failure leaves it so."""
    try:
        with ExitStack() as cleanup:
            if not path.exists():
                path.mkdir(parents=True)
                cleanup.callback(_remove_if_empty, path)
            if others := sorted(entry.name for entry in path.iterdir() if entry.name != WORK_FOLDER):
                raise UserError(f"{path} is not empty: it has {others[0]}. Choose a new folder, or empty it.")
            folder = OwnedFolder(path)
            cleanup.callback(folder.close)
            cleanup.callback(shutil.rmtree, folder.work, ignore_errors=True)
            with folder.staging() as staging:
                if needed_bytes > (free := shutil.disk_usage(path).free):
                    raise UserError(
                        f"The result will take {needed_bytes / 1e9:,.1f} GB, and the disk of {path} has "
                        f"{free / 1e9:,.1f} GB free. Make room, or choose another folder."
                    )
                yield staging
    except OSError as error:
        raise UserError(
            f"Cannot write to {path}: {error.strerror}. Put that right, or choose another folder."
        ) from None


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # some network file systems cannot do this for a folder
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    for path in [*folder.iterdir(), folder]:
        sync(path)


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()
