"""From the bytes of a text file, compressed or not, to its lines."""

import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...decoding import decoded, refuse_undecoded
from ...errors import UserError
from .record import UnsizedRecord, check_row_size

COMPRESSIONS = (".gz", ".zst")
BLOCK_BYTES = 2**15

# A line's number and text. A long line comes in several fragments, so that nothing has to hold it whole.
Fragment = tuple[int, str]


@contextmanager
def open_text(path: Path, raw: io.BufferedReader) -> Iterator[Iterator[Fragment]]:
    try:
        with _decompressed(path, raw) as stream:
            yield _fragments(path, decoded(path, iter(lambda: stream.read(BLOCK_BYTES), b"")))
    except (OSError, EOFError, zlib.error) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the archive's
            raise
        raise UserError(
            f"{path} is cut off, damaged or not a {path.suffix} archive ({error}). "
            "Copy it again, or unpack it and name the result."
        ) from None


def whole_lines(path: Path, fragments: Iterable[Fragment]) -> Iterator[Fragment]:
    parts: list[str] = []
    length = 0
    for number, text in fragments:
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


def plain_rows(path: Path, fragments: Iterator[Fragment]) -> Iterator[UnsizedRecord]:
    for number, line in whole_lines(path, fragments):
        if line.strip():
            yield f"{path}, line {number}", {"text": line.rstrip("\n")}


def _decompressed(path: Path, raw: io.BufferedReader) -> io.BufferedIOBase:
    suffix = path.suffix.lower()
    if suffix not in COMPRESSIONS:
        return raw
    if not raw.peek(1):
        raise EOFError("it is empty")
    if suffix == ".gz":
        return gzip.GzipFile(fileobj=raw)
    import pyarrow  # unlike the `zstandard` package's reader, it notices an archive that is cut off

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


def _fragments(path: Path, blocks: Iterable[str]) -> Iterator[Fragment]:
    number, starts_line, held = 1, True, ""
    for block in itertools.chain(blocks, [""]):
        lines = io.StringIO(held + block).readlines()
        held = lines.pop() if len(lines) > 1 else ""  # the next block may go on with it
        for text in lines:
            if "\x00" in text:
                raise UserError(f"{path}, line {number} has a NUL byte. Remove it; UTF-16 needs a BOM.")
            refuse_undecoded(path, text, number)
            # Files joined with `cat` have a BOM on later lines too.
            yield number, text.removeprefix("\ufeff") if starts_line else text
            starts_line = text.endswith("\n")
            number += starts_line
