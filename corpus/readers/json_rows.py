"""The rows of a JSON file: objects one after another, or the items of one array."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError
from .record import MAX_DEPTH, MAX_ROW_SIZE, UnsizedRecord, check_row_size
from .text_lines import Fragment, whole_lines

READ_AHEAD = 2**16  # characters of an array

_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")
_LONGEST_WORD = len("-Infinity")


def json_rows(path: Path, fragments: Iterator[Fragment]) -> Iterator[UnsizedRecord]:
    if first := next((fragment for fragment in fragments if fragment[1].strip()), None):
        start = first[1].strip()
        read = _array_rows if start.startswith("[") else _indented_rows if start == "{" else _line_rows
        yield from read(path, itertools.chain([first], fragments))


def _line_rows(path: Path, fragments: Iterator[Fragment]) -> Iterator[UnsizedRecord]:
    for number, line in whole_lines(path, fragments):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(where, error) from None
            yield where, _checked(value, line, where)


def _indented_rows(path: Path, fragments: Iterator[Fragment]) -> Iterator[UnsizedRecord]:
    """Objects of several lines each, one after another, as `jq` writes them."""
    window = _Window(fragments)
    for number in itertools.count(1):
        if not window.peek():
            return
        yield window.record(f"{path}, row {number}")


def _array_rows(path: Path, fragments: Iterator[Fragment]) -> Iterator[UnsizedRecord]:
    window = _Window(fragments)
    window.take("[")
    number = 0
    while not window.take("]"):
        if number and not window.take(","):
            cause = f"line {window.line()} needs `,` or `]`" if window.peek() else "the file is cut off before its `]`"
            raise _invalid(f"{path}, after row {number},", cause)
        number += 1
        yield window.record(f"{path}, row {number}")
    if window.peek():
        raise _invalid(f"{path}, line {window.line()}", "more follows the end of the array")


class _Window:
    """Moves over a text, and hands `json` one value at a time. ijson names no line, and refuses Python's NaN."""

    def __init__(self, fragments: Iterator[Fragment]) -> None:
        self._fragments = fragments
        self._text = ""
        self._position = 0
        self._last_line = 1  # the line in which `_text` ends

    def peek(self) -> str:
        """Skips space. Gives the next character, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._extend():
                return ""
        self._position = found.start()
        return found.group()

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def line(self) -> int:
        return self._last_line - self._text.count("\n", self._position)

    def record(self, where: str) -> UnsizedRecord:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_WORD:
                    check_row_size(len(self._text) - self._position, where)
                    if self._extend():
                        continue
                self._position = error.pos
                raise _invalid(where, f"{error.msg}: line {self.line()}") from None
            except (ValueError, RecursionError) as error:
                raise _invalid(where, error) from None
            check_row_size(end - self._position, where)
            text, self._position = self._text[self._position : end], end
            return where, _checked(value, text, where)

    def _extend(self) -> bool:
        """Doubles what is unread, so that all tries at a long value together take linear time."""
        parts = [self._text[self._position :]]
        wanted = max(READ_AHEAD, min(len(parts[0]), MAX_ROW_SIZE - len(parts[0])))
        for number, text in self._fragments:
            ends_line = text.endswith("\n")
            parts.append("\n" if ends_line and text.isspace() else text)  # JSON knows fewer kinds of space
            self._last_line = number + ends_line
            wanted -= len(text)
            if wanted < 0:
                break
        if len(parts) > 1:
            self._text, self._position = "".join(parts), 0
        return len(parts) > 1


def _checked(value: Any, text: str, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f'{where} is not a JSON object. Write rows such as {{"text": "..."}}.')
    if len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
        raise _invalid(where, RecursionError())
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level:
        items = itertools.chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        depth, level = depth + 1, [item for item in items if isinstance(item, (dict, list))]
    return depth


def _invalid(where: str, cause: Exception | str) -> UserError:
    if isinstance(cause, RecursionError):
        return UserError(f"{where} is not valid JSON within the limit of {MAX_DEPTH} levels of nesting. Flatten it.")
    if isinstance(cause, json.JSONDecodeError):
        cause = f"{cause.msg}: column {cause.pos + 1}"
    return UserError(f"{where} is not valid JSON ({cause}). Write one JSON object a line, or one array of objects.")
