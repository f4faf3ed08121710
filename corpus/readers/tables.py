"""The records of Parquet and Arrow files, a few rows at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import UserError
from .record import Record, check_row_size

if TYPE_CHECKING:
    import pyarrow

BATCH_ROWS = 256
BATCH_BYTES = 2**20

# Rows, and the bytes of the file that each took.
_Batches = Iterator[tuple["pyarrow.RecordBatch", int]]
_Decoder = Callable[[Any], Any]


def table_records(path: Path) -> Iterator[Record]:
    import pyarrow

    kind, read = ("Parquet", _parquet_batches) if path.suffix.lower() == ".parquet" else ("Arrow", _arrow_batches)
    number = 0
    try:
        with pyarrow.OSFile(bytes(path)) as file:
            for batch, size in read(path, file):
                batch.validate(full=True)  # damaged offsets would crash the process
                decoders = _decoders(batch.schema)
                for part in _small_parts(batch):
                    check_row_size(_own_size(part), f"{path}, row {number + 1}")
                    for fields in part.to_pylist():
                        number += 1
                        yield Record(f"{path}, row {number}", _decoded(fields, decoders), size)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        place = f" after row {number}" if number else ""
        raise UserError(
            f"{path} is cut off, damaged or not {kind}{place} ({str(error).strip()}). Copy or write it again."
        ) from None


def _parquet_batches(path: Path, file: "pyarrow.NativeFile") -> _Batches:
    from pyarrow.parquet import ParquetFile

    # Without a buffer, a row group is read whole.
    table = ParquetFile(file, buffer_size=BATCH_BYTES, pre_buffer=False, page_checksum_verification=True)
    size = file.size() // max(1, table.metadata.num_rows)
    rows_before = 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        mean_size = group.total_byte_size // max(1, group.num_rows)
        check_row_size(mean_size, f"{path}, row {rows_before + 1} or a later one")
        rows_at_once = min(BATCH_ROWS, BATCH_BYTES // (mean_size + 1) + 1)
        for batch in table.iter_batches(rows_at_once, [index], use_threads=False):
            rows_before += len(batch)
            yield batch, size
    if rows_before != table.metadata.num_rows:
        raise ValueError(f"its footer counts {table.metadata.num_rows} rows")


def _arrow_batches(path: Path, file: "pyarrow.NativeFile") -> _Batches:
    from pyarrow import ipc

    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    if has_footer:
        reader = ipc.open_file(file)
        for index in range(reader.num_record_batches):
            batch = reader.get_batch(index)
            yield batch, file.size() // max(1, reader.num_record_batches * len(batch))
        return
    stream = ipc.open_stream(file)
    end = file.tell()
    for batch in stream:
        start, end = end, file.tell()
        yield batch, (end - start) // max(1, len(batch))
    # pyarrow takes the end of the file for the end of the stream, and reads nothing after the stream's end mark.
    if file.tell() == end:
        raise ValueError("the stream has no end mark")
    if file.tell() != file.size():
        raise ValueError("more follows the end of the stream")


def _small_parts(batch: "pyarrow.RecordBatch") -> Iterator["pyarrow.RecordBatch"]:
    """Rows take far more memory as Python objects. Only a single row can exceed BATCH_BYTES."""
    if len(batch) <= 1 or (len(batch) <= BATCH_ROWS and _own_size(batch) <= BATCH_BYTES):
        yield batch
    else:
        yield from _small_parts(batch.slice(0, len(batch) // 2))
        yield from _small_parts(batch.slice(len(batch) // 2))


def _own_size(batch: "pyarrow.RecordBatch") -> int:
    """Without what every slice shares, such as a dictionary or the buffers of string views."""
    return int(batch.nbytes - batch.slice(0, 0).nbytes)


def _decoders(fields: Iterable["pyarrow.Field"]) -> dict[str, _Decoder]:
    return {field.name: decode for field in fields if (decode := _decoder(field.type))}


def _decoded(fields: dict[str, Any], decoders: dict[str, _Decoder]) -> dict[str, Any]:
    return fields | {name: decode(fields[name]) for name, decode in decoders.items()}


def _decoder(kind: "pyarrow.DataType") -> _Decoder | None:
    """What gives a value back as it was before it went into the table, if that differs."""
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):  # `datasets` stores objects whose keys vary so. Their nulls are their own
        return lambda text: text and json.loads(text)
    if isinstance(kind, pyarrow.StructType):  # an object has the fields of all others in its column, as nulls
        inner = _decoders(kind)
        return lambda fields: (
            fields and {name: value for name, value in _decoded(fields, inner).items() if fields[name] is not None}
        )
    if hasattr(kind, "value_field") and (decode_item := _decoder(kind.value_type)):  # every kind of list
        return lambda items: items and list(map(decode_item, items))
    return None
