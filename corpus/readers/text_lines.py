"""From the bytes of a text file, compressed or not, to its lines."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import UserError
from .record import Row, check_row_size

COMPRESSIONS = (".gz", ".zst")
PIECE_LENGTH = 2**20

# A line's number and text. A long line comes in several pieces, so that nothing has to hold it whole.
Piece = tuple[int, str]

# Bytes that do not decode arrive as lone surrogates, so that the error can name their line.
_UNDECODABLE = re.compile("[\ud800-\udfff]")
_CONVERT = "Convert it to UTF-8, for example with `iconv -f GB18030 -t UTF-8`."


@contextmanager
def open_text(path: Path, raw: io.BufferedReader) -> Iterator[Iterator[Piece]]:
    """Every kind of line break arrives as \\n."""
    try:
        stream = _decompressed(path, raw)
        utf16 = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with io.TextIOWrapper(stream, "utf-16" if utf16 else "utf-8", errors="surrogateescape") as file:
            yield _pieces(path, file)
    except UnicodeError:
        raise UserError(f"{path} is damaged UTF-16. {_CONVERT}") from None
    except (OSError, EOFError, zlib.error) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the archive's
            raise
        raise UserError(
            f"{path} is cut off, damaged or not a {path.suffix} archive ({error}). "
            "Copy it again, or unpack it and name the result."
        ) from None


def whole_lines(path: Path, pieces: Iterable[Piece]) -> Iterator[Piece]:
    parts: list[str] = []
    length = 0
    for number, text in pieces:
        if not parts and text.endswith("\n"):
            yield number, text
            continue
        parts.append(text)
        length += len(text)
        check_row_size(length, f"{path}, line {number}")
        if text.endswith("\n"):
            line, parts, length = "".join(parts), [], 0
            yield number, line
    if parts:
        yield number, "".join(parts)


def plain_rows(path: Path, pieces: Iterator[Piece]) -> Iterator[Row]:
    for number, line in whole_lines(path, pieces):
        if line.strip():
            yield f"{path}, line {number}", {"text": line.rstrip("\n")}


def _decompressed(path: Path, raw: io.BufferedReader) -> io.BufferedReader:
    suffix = path.suffix.lower()
    if suffix not in COMPRESSIONS:
        return raw
    if not raw.peek(1):
        raise EOFError("it is empty")
    if suffix == ".gz":
        return io.BufferedReader(gzip.GzipFile(fileobj=raw))
    import pyarrow  # unlike the `zstandard` package's reader, it notices an archive that is cut off

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


def _pieces(path: Path, file: io.TextIOWrapper) -> Iterator[Piece]:
    number, starts_line = 1, True
    while text := file.readline(PIECE_LENGTH):
        if "\x00" in text:
            raise UserError(f"{path}, line {number} has a NUL byte. Remove it; UTF-16 needs a BOM.")
        if not text.isascii() and _UNDECODABLE.search(text):
            raise UserError(f"{path}, line {number} is not UTF-8 text. {_CONVERT}")
        # Files joined with `cat` have a BOM on later lines too.
        yield number, text.removeprefix("\ufeff") if starts_line else text
        starts_line = text.endswith("\n")
        number += starts_line
