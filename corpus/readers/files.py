"""Reads the records of a data file, one at a time."""

from collections.abc import Iterator
from pathlib import Path

from ...checkpoints_tools.hf_folder import refuse_lfs_pointer
from ...errors import UserError
from .csv_rows import csv_rows, tsv_rows
from .json_rows import json_rows
from .record import Record
from .tables import table_records
from .text_lines import COMPRESSIONS, open_text, plain_rows

__all__ = ["SUFFIXES", "Record", "file_kind", "is_data_file", "read_records"]

_TEXT_READERS = {".jsonl": json_rows, ".json": json_rows, ".csv": csv_rows, ".tsv": tsv_rows, ".txt": plain_rows}
_TABLES = (".parquet", ".arrow")

SUFFIXES = (*_TEXT_READERS, *_TABLES)


def file_kind(path: Path) -> str:
    """The suffix, in lower case and without that of a compression."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def is_data_file(path: Path) -> bool:
    return _has_known_suffix(path) and path.is_file()


def read_records(path: Path) -> Iterator[Record]:
    """A text file has one record a line, with the field `text`. Blank lines are no records."""
    if not _has_known_suffix(path):
        raise UserError(
            f"{path} is not a {', '.join(SUFFIXES)} file, or one of the text kinds as {' or '.join(COMPRESSIONS)}. "
            "Convert or rename it."
        )
    try:
        refuse_lfs_pointer(path)
        yield from table_records(path) if file_kind(path) in _TABLES else _text_records(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _has_known_suffix(path: Path) -> bool:
    return file_kind(path) in _TEXT_READERS or path.suffix.lower() in _TABLES


def _text_records(path: Path) -> Iterator[Record]:
    with path.open("rb") as raw, open_text(path, raw) as fragments:
        end = 0
        for where, fields in _TEXT_READERS[file_kind(path)](path, fragments):
            start, end = end, raw.tell()
            yield Record(where, fields, end - start)
