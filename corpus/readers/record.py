"""What the readers of all file types give, and their limits."""

from typing import Any, NamedTuple

from ...errors import UserError

MAX_ROW_SIZE = 256_000_000  # characters of a text file, or bytes of a table
MAX_DEPTH = 500  # of lists and objects: half of Python's recursion limit, so that later code can walk a row

Row = tuple[str, dict[str, Any]]  # a record without its size


class Record(NamedTuple):
    where: str  # for errors
    fields: dict[str, Any]
    size: int  # about how many bytes of the file it took: text is read in blocks, and one record stands for each


def check_row_size(size: int, where: str) -> None:
    if size > MAX_ROW_SIZE:
        raise UserError(
            f"{where} is larger than the limit for one row, {MAX_ROW_SIZE // 1_000_000} MB. "
            "Split it into several rows, or look for a missing quote or line break."
        )
