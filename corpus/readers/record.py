"""What the readers of all file types give, their limits, and batches of rows."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from ...errors import UserError

MAX_ROW_SIZE = 256_000_000  # characters of a text file, or bytes of a table
MAX_DEPTH = 500  # of lists and objects: half of Python's recursion limit, so that later code can walk a row

UnsizedRecord = tuple[str, dict[str, Any]]
Item = TypeVar("Item")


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


def batched(items: Iterable[Item], size_of: Callable[[Item], int], enough: int, most: int = 0) -> Iterator[list[Item]]:
    """A batch ends once its size is `enough` or, if that is given, with `most` items."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= enough or len(batch) == most:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
