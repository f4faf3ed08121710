"""What a record means: a text to tokenise, or an example that is tokenised already."""

import itertools
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from .files import Record, read_records
from .sources import Source

IGNORED_LABEL = -100

Ids = NDArray[np.int32]


class Example(NamedTuple):
    """Labels line up with ids: the token at i is trained to predict `labels[i + 1]`."""

    ids: Ids
    labels: Ids


def holds_token_ids(sources: Sequence[Source]) -> bool:
    """Decided by the first record. A later one of the other kind is refused when it is read."""
    first_records = []
    for source in sources:
        if (record := next(_records(source), None)) is None:
            raise UserError(f"dataset `{source.name}` has no rows. Check its files.")
        first_records.append(record)
    return "input_ids" in first_records[0].fields


def read_sources(
    sources: Sequence[Source], max_samples: int | None, on_bytes: Callable[[int], None]
) -> Iterator[tuple[Source, Record]]:
    for source in sources:
        for record in itertools.islice(_records(source), max_samples):
            on_bytes(record.size)
            yield source, record


def text_of(source: Source, record: Record) -> str:
    text = record.fields.get(source.text_column)
    query = record.fields.get(source.query_column) if source.query_column else None
    if source.text_column not in record.fields:
        raise UserError(
            f"{record.where} has no column `{source.text_column}`, only {reprlib.repr(list(record.fields))}. "
            'Rename the column, or map it in dataset_info.json: "columns": {"prompt": "NAME"}.'
        )
    for column, value in ((source.text_column, text), (source.query_column, query or "")):
        if not isinstance(value, str):
            raise UserError(f"{record.where}: `{column}` is {reprlib.repr(value)}. Make it a string, or drop the row.")
    joined = "\n".join(part for part in (text, query) if part)
    try:
        joined.encode()
    except UnicodeEncodeError:
        raise UserError(f"{record.where} has half of a \\u surrogate pair. Remove that escape.") from None
    return joined


def example_of(record: Record, vocabulary_size: int) -> Example:
    if "input_ids" not in record.fields:
        raise UserError(
            f"{record.where} has no `input_ids`, but the first row has. Keep text and ids in separate jobs."
        )
    ids = _integers(record, "input_ids", record.fields["input_ids"])
    labels, mask = (
        default if record.fields.get(column) is None else _integers(record, column, record.fields[column])
        for column, default in (("labels", ids), ("attention_mask", np.ones_like(ids)))
    )
    if not len(ids) == len(labels) == len(mask):
        raise UserError(f"{record.where}: input_ids, labels and attention_mask differ in length. Line them up.")
    if not np.isin(mask, (0, 1)).all() or not mask.any():
        raise UserError(f"{record.where}: attention_mask must hold only 0 and 1, and some 1. Give one example a row.")
    ids, labels = ids[mask == 1], labels[mask == 1]
    for column, values in (("input_ids", ids), ("labels", labels[labels != IGNORED_LABEL])):
        if len(outside := values[(values < 0) | (values >= vocabulary_size)]):
            raise UserError(
                f"{record.where}: `{column}` holds {outside[0]}, but the model's ids are 0 to {vocabulary_size - 1}. "
                f"Tokenise with this model's tokenizer; a label of {IGNORED_LABEL} is ignored."
            )
    return Example(ids.astype(np.int32), labels.astype(np.int32))


def _integers(record: Record, column: str, value: Any) -> NDArray[np.int64]:
    if not isinstance(value, list) or set(map(type, value)) != {int} or max(map(abs, value)) >= 2**63:
        raise UserError(f"{record.where}: `{column}` is {reprlib.repr(value)}. Give a non-empty list of integers.")
    return np.array(value, dtype=np.int64)


def _records(source: Source) -> Iterator[Record]:
    return itertools.chain.from_iterable(map(read_records, source.files))
