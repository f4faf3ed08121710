"""Reads the records of a data file, one at a time."""

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints_tools.hf_folder import refuse_lfs_pointer
from ..errors import UserError

# Bytes that do not decode arrive as lone surrogates, so that the error can name their line.
_UNDECODABLE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    where: str  # for errors
    fields: dict[str, Any]
    size: int  # about how many bytes of the file it took


def read_records(path: Path) -> Iterator[Record]:
    """A text file has one record a line, with the field `text`. Blank lines are no records."""
    try:
        refuse_lfs_pointer(path)
        lines = _lines(path)
        if path.suffix.lower() == ".txt":
            for number, line in lines:
                yield Record(f"{path}, line {number}", {"text": line.rstrip("\n")}, len(line.encode()))
        elif first := next(lines, None):
            read = _json_array if first[1].lstrip().startswith("[") else _json_lines
            yield from read(path, itertools.chain([first], lines))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as raw:
        utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    remedy = "Convert it to UTF-8, for example with `iconv -f GB18030 -t UTF-8`."
    try:
        with path.open(encoding="utf-16" if utf16 else "utf-8", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\x00" in line:
                    raise UserError(f"{path}, line {number} has a NUL byte. Remove it; UTF-16 needs a BOM.")
                if _UNDECODABLE.search(line):
                    raise UserError(f"{path}, line {number} is not UTF-8 text. {remedy}")
                line = line.removeprefix("\ufeff")  # files joined with `cat` have a BOM on later lines too
                if line.strip():
                    yield number, line
    except UnicodeError:
        raise UserError(f"{path} is damaged UTF-16. {remedy}") from None


def _json_lines(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
    for number, line in lines:
        where = f"{path}, line {number}"
        yield _record(where, _parse(line, where), len(line.encode()))


def _json_array(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
    rows = _parse("".join(line for _, line in lines), str(path))
    size = path.stat().st_size // max(1, len(rows))
    for number, row in enumerate(rows, 1):
        yield _record(f"{path}, row {number}", row, size)


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{where} is not valid JSON ({error}). Write one JSON object a line, or one array of objects."
        ) from None


def _record(where: str, value: Any, size: int) -> Record:
    if not isinstance(value, dict):
        raise UserError(f'{where} is not a JSON object. Write rows such as {{"text": "..."}}.')
    return Record(where, value, size)
