"""Stops a new run that would train on other data than its job seems to mean."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ...errors import UserError
from ..rows.schema import rivals_of
from ..settings import CorpusSettings
from .row_counts import RowCounts
from .sources import Source


def require_response_column(sources: Sequence[Source], settings: CorpusSettings) -> None:
    read = {source.schema.columns.get("response") for source in sources}
    if settings.response_column and read.isdisjoint(settings.response_column):
        raise UserError(
            f"`response_column` is {', '.join(settings.response_column)}, but no dataset that is given by its path has "
            "such a column beside its prompts. Correct the key, or remove it."
        )


def refuse_guess(source: Source, filled: Iterable[str], settings: CorpusSettings) -> None:
    """`filled` are the columns that some row fills."""
    column = source.schema.columns.get("response")
    if not source.recognised or column is None or column in settings.response_column:
        return
    if rivals := rivals_of(source.schema, "response", filled):
        names = [column, *rivals]
        raise UserError(
            f"The answers of dataset `{source.name}` may be those in {' or in '.join(f'`{name}`' for name in names)}. "
            f"Choose with {' or '.join(f'`response_column: {name}`' for name in names)}."
        )


def refuse_loss(source: Source, counts: RowCounts, all_dropped: Path | None, settings: CorpusSettings) -> None:
    """Rows beyond `max_samples` are not read, and so count on neither side."""
    if counts.dropped and counts.dropped / counts.rows > settings.max_dropped_ratio:
        commonest = max(counts.causes.values(), key=lambda cause: cause.rows)
        raise UserError(
            f"{next(counts.lines(source, all_dropped))}\n"
            f"The commonest cause, in {commonest.rows:,} of them, is that of {commonest.first}\n"
            f"All are listed in {all_dropped}\n"
            f"Correct the rows or their columns. To train on what is left, raise `max_dropped_ratio` from "
            f"{settings.max_dropped_ratio:g}: 1 allows any loss."
        )
