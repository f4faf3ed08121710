"""From the bytes of a user's file to its text: UTF-8, or UTF-16 with a BOM. No other encoding is guessed."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings  # type: ignore[import-untyped]

from .errors import UserError

LARGEST_SMALL_FILE = 2**20

_UNDECODED = re.compile("[\ud800-\udfff]")
_CONVERT = "Convert it to UTF-8, for example with `iconv -f GB18030 -t UTF-8`."


def decoded(path: Path, blocks: Iterable[bytes], errors: str = "surrogateescape") -> Iterator[str]:
    """Line breaks arrive as \\n, and bytes that do not decode as lone surrogates, so that their line can be named."""
    decoder = io.IncrementalNewlineDecoder(webencodings.IncrementalDecoder("utf-8", errors), translate=True)
    try:
        yield from map(decoder.decode, blocks)
        yield decoder.decode(b"", final=True)
    except UnicodeError:
        raise UserError(f"{path} is damaged UTF-16. {_CONVERT}") from None


def refuse_undecoded(path: Path, text: str, first_line: int = 1) -> None:
    if not text.isascii() and (found := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, found.start())
        raise UserError(f"{path}, line {line} is not UTF-8 text. {_CONVERT}")


def read_small_file(path: Path, kind: str, if_unread: str, if_large: str, errors: str = "surrogateescape") -> str:
    """`if_unread` and `if_large` are the advice in those two errors."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_SMALL_FILE + 1)
    except OSError as error:
        raise UserError(f"Cannot read the {kind} {path}: {error.strerror}. {if_unread}") from None
    if len(content) > LARGEST_SMALL_FILE:
        raise UserError(f"{path} is over {LARGEST_SMALL_FILE >> 20} MiB, so it is no {kind}. {if_large}")
    refuse_undecoded(path, text := "".join(decoded(path, [content], errors)))
    return text
