"""The rows of a CSV or TSV file. Cells stay text, and an empty one is None."""

import csv
import itertools
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...errors import UserError
from .record import MAX_ROW_SIZE, UnsizedRecord, check_row_size
from .text_lines import Fragment, whole_lines

_EXCEL_HINT = re.compile(r"sep=.\s*")
_QUOTED = re.compile('"[^"]*"')
_QUOTING = 'Put quotes around a cell that holds a separator, a line break or a quote, and write its quotes as "".'


def csv_rows(path: Path, fragments: Iterator[Fragment], separators: str = ",;\t") -> Iterator[UnsizedRecord]:
    """The header's most frequent separator counts, and in a tie the first of `separators`."""
    lines = whole_lines(path, fragments)
    filled = (line for line in lines if line[1].strip(f"{separators} \n") and not _EXCEL_HINT.fullmatch(line[1]))
    if (header := next(filled, None)) is None:
        return
    unquoted = _QUOTED.sub("", header[1])
    separator = max(separators, key=unquoted.count)
    spaced = unquoted.count(f"{separator} ") == unquoted.count(separator) > 0
    names: list[str] = []
    for where, cells, has_line_break in _cells(path, itertools.chain([header], lines), separator, spaced):
        if not names:
            names = _column_names(where, cells)
            named = max(index for index, name in enumerate(names, 1) if name)
        elif len(cells) > len(names) or any(cells[named:]):
            raise UserError(
                f"{where} has {len(cells)} cells, but the header names only {reprlib.repr(names[:named])}. "
                f"The first line must be the header. {_QUOTING}"
            )
        elif len(cells) < named and not has_line_break:
            raise UserError(f"{where} ends after {len(cells)} of {named} cells. The file is cut off: copy it again.")
        elif cells != names or named == 1:  # files joined with `cat` repeat their header
            yield where, {name: cell or None for name, cell in itertools.zip_longest(names, cells) if name}


def tsv_rows(path: Path, fragments: Iterator[Fragment]) -> Iterator[UnsizedRecord]:
    return csv_rows(path, fragments, "\t,;")


def _cells(
    path: Path, lines: Iterable[Fragment], separator: str, spaced: bool
) -> Iterator[tuple[str, list[str], bool]]:
    """Each row that is not blank: where it starts, its cells, and whether a line break ends it."""
    where, size, line = "", 0, ""

    def measured_lines() -> Iterator[str]:
        nonlocal where, size, line
        for number, line in lines:
            if not size:
                where = f"{path}, line {number}"
            size += len(line)
            check_row_size(size, where)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    try:
        # Unless it is strict, as pyarrow's cannot be, a quote that is never closed swallows the rest of the file.
        for cells in csv.reader(measured_lines(), delimiter=separator, skipinitialspace=spaced, strict=True):
            size = 0
            if any(map(str.strip, cells)):
                yield where, cells, line.endswith("\n")
    except csv.Error as error:
        raise UserError(f"{where} has a stray quote, or the file is cut off ({error}). {_QUOTING}") from None


def _column_names(where: str, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    name, count = Counter(filter(None, names)).most_common(1)[0]
    if count > 1:
        raise UserError(
            f"{where}, the header, names {reprlib.repr(name)} {count} times. Give each column its own name."
        )
    return names
