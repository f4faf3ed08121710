"""From the names in a job's `dataset` to files and the columns to read."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoints_tools.hf_folder import read_json_object
from ..errors import UserError

INFO_FILE = "dataset_info.json"
SUFFIXES = (".jsonl", ".json", ".txt")

_REMOTE_FIELDS = ("hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]
    text_column: str = "text"
    query_column: str | None = None  # where not empty, it follows the text on a new line


def find_sources(names: Sequence[str], dataset_dir: Path) -> list[Source]:
    """A name in dataset_info.json wins over a path. A path may be relative to `dataset_dir` too."""
    info_path = dataset_dir / INFO_FILE
    info = read_json_object(info_path) if info_path.is_file() else {}
    sources = []
    for name in names:
        path = next((path for path in (Path(name).expanduser(), dataset_dir / name) if path.exists()), None)
        if name in info:
            sources.append(_from_entry(name, info[name], info_path))
        elif path is not None:
            sources.append(Source(name, _data_files(path)))
        else:
            absent = "" if info_path.is_file() else ", which does not exist"
            hint = "".join(f" Did you mean `{near}`?" for near in difflib.get_close_matches(name, info, n=1))
            raise UserError(
                f"dataset `{name}` is neither a path nor a name in {info_path}{absent}.{hint} "
                f"Check `dataset` and `dataset_dir`; paths are relative to {Path.cwd()}."
            )
    return sources


def _from_entry(name: str, entry: Any, info_path: Path) -> Source:
    where = f"`{name}` in {info_path}"
    if not isinstance(entry, dict) or not isinstance(entry.get("columns", {}), dict):
        raise UserError(f'{where} must look like {{"file_name": "corpus.jsonl", "columns": {{"prompt": "text"}}}}.')
    if any(entry.get(field) for field in _REMOTE_FIELDS) or not isinstance(entry.get("file_name"), str):
        raise UserError(f"{where} is not a local dataset. Save it as JSONL, and give only its `file_name`.")
    if entry.get("formatting", "alpaca") != "alpaca" or entry.get("ranking"):
        raise UserError(f"{where} holds conversations or preferences. Give plain text, or rows of input_ids.")
    if entry.get("num_samples") is not None:
        raise UserError(f"{where} sets `num_samples`, which is not supported. Remove it; `max_samples` limits rows.")
    path = info_path.parent / entry["file_name"]
    if not path.exists():
        raise UserError(f"{where} names {path}, which does not exist. Correct its `file_name`.")
    files = _data_files(path)
    if "columns" not in entry and all(file.suffix.lower() == ".txt" for file in files):
        return Source(name, files)
    columns = entry.get("columns", {"prompt": "instruction", "query": "input"})
    if not isinstance(columns.get("prompt", ""), str) or not isinstance(columns.get("query") or "", str):
        raise UserError(f"{where}: the values in `columns` must be the names of columns.")
    return Source(name, files, columns.get("prompt", "text"), columns.get("query"))


def _data_files(path: Path) -> tuple[Path, ...]:
    """Sorted, so that every node reads a folder in the same order."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if not file.name.startswith(".") and file.name != INFO_FILE)
    if not files:
        raise UserError(f"The folder {path} is empty. Put the data files into it.")
    for file in files:
        if not file.is_file() or file.suffix.lower() not in SUFFIXES:
            raise UserError(f"{file} is not a {' or '.join(SUFFIXES)} file. Convert it, or move it out of the dataset.")
    return tuple(files)
