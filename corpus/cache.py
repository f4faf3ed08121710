"""Tokens on disk: written once as a stream, then memory-mapped by every rank that can see the folder."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from ..errors import UserError
from .rows import IGNORED_LABEL, Ids

CACHE_VERSION = 1  # raise it whenever the same input would give other files


@dataclass(frozen=True)
class TokenStream:
    """What goes into the cache: for each row its ids and, in every row or in none, its labels."""

    rows: Iterable[tuple[Ids, Ids | None]]
    bos_id: int | None = None


@dataclass(frozen=True)
class TokenStore:
    ids: Ids  # all rows, end to end
    labels: Ids | None
    offsets: NDArray[np.int64]  # where each row starts, and then the end
    bos_id: int | None
    rows_without_labels: int
    digest: str  # of the contents, for comparing nodes


def cache_root() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SHARDLINE_CACHE") or user_cache / "shardline")


def cached_tokens(files: Sequence[Path], options: object, build: Callable[[], TokenStream]) -> TokenStore:
    """The tokens of these files and JSON options. The first process to ask builds them, and the others wait."""
    # Hashing a large corpus would cost minutes a start. Any write changes ctime, which no tool can set back.
    stats = {str(file.resolve()): file.stat() for file in files}
    identities = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()]
    key = hashlib.sha256(json.dumps([CACHE_VERSION, identities, options]).encode()).hexdigest()[:32]
    folder = cache_root() / "tokens" / key
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _write(folder, build())
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {folder.parent} ({error}). Set SHARDLINE_CACHE to a folder with room."
        ) from None
    return _open(folder)


def _write(folder: Path, stream: TokenStream) -> None:
    partial = folder.with_suffix(".partial")
    partial.mkdir(exist_ok=True)
    digest = hashlib.sha256()
    total = rows_without_labels = 0
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        files = {name: stack.enter_context((partial / name).open("wb")) for name in ("ids", "labels", "offsets")}

        def append(name: str, values: NDArray[np.int32] | np.int64) -> None:
            content = values.tobytes()
            files[name].write(content)
            digest.update(content)

        append("offsets", np.int64(0))
        for ids, labels in stream.rows:
            total += len(ids)
            append("ids", ids)
            append("offsets", np.int64(total))
            if labels is not None:
                append("labels", labels)
                rows_without_labels += bool((labels[1:] == IGNORED_LABEL).all())
        for file in files.values():
            file.close()
        summary = {
            "bos_id": stream.bos_id,
            "rows_without_labels": rows_without_labels,
            "digest": digest.hexdigest(),
            "sizes": {name: (partial / name).stat().st_size for name in files},
        }
        (partial / "summary.json").write_text(json.dumps(summary), encoding="utf-8")
        partial.rename(folder)


def _open(folder: Path) -> TokenStore:
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        if any((folder / name).stat().st_size != size for name, size in summary["sizes"].items()):
            raise ValueError("a file has the wrong size")
    except (OSError, ValueError) as error:
        raise UserError(f"The token cache {folder} is damaged ({error}). Delete that folder.") from None
    return TokenStore(
        ids=np.memmap(folder / "ids", np.int32, "r"),
        labels=np.memmap(folder / "labels", np.int32, "r") if summary["sizes"]["labels"] else None,
        offsets=np.memmap(folder / "offsets", np.int64, "r"),
        bos_id=summary["bos_id"],
        rows_without_labels=summary["rows_without_labels"],
        digest=summary["digest"],
    )
