"""What became of every row of a dataset. It is kept with the cached tokens, so that every start can say it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from ..models.media import Medium
from .dataset_info import INFO_FILE
from .layouts import SEEN, USUAL_COLUMNS, refusal_of
from .sources import Source

DROPPED_SHOWN = 10
COLUMNS_SHOWN = 20


class Tally(BaseModel):
    rows: int = 0
    dropped: int = 0
    first_dropped: list[str] = []
    cut: int = 0
    without_labels: int = 0
    same_answers: int = 0
    images: int = 0
    videos: int = 0
    media_cut_off: int = 0
    columns: dict[str, bool] = {}  # those that some row has, and whether one fills it

    def count_media(self, media: Sequence[Medium]) -> None:
        self.videos += sum(medium.is_video for medium in media)
        self.images += sum(not medium.is_video for medium in media)

    def lines(self, source: Source, all_dropped: Path | None) -> Iterator[str]:
        counts = {
            "cut at `cutoff_len`": self.cut,
            "with no label to predict": self.without_labels,
            "with the same tokens in both answers": self.same_answers,
        }
        details = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        kept = f"{self.rows - self.dropped:,} kept" + (f" ({details})" if details else "")
        sample = f"; `num_samples` draws {source.num_samples:,}" if source.num_samples else ""
        account = f"{self.rows:,} rows, {kept}, {self.dropped:,} dropped{sample}"
        yield f"Dataset {source.name}, {self._format(source)}: {account}."
        if self.images or self.videos:
            lost = f" {self.media_cut_off:,} more lay in turns that `cutoff_len` cut off." * bool(self.media_cut_off)
            yield f"  Images: {self.images:,}. Videos: {self.videos:,}.{lost}"
        yield from (f"  Dropped {line}" for line in self.first_dropped)
        if self.dropped > len(self.first_dropped):
            yield f"  All {self.dropped:,} dropped rows are listed in {all_dropped}"
        for remark in (*source.remarks, *self._about_columns(source)):
            yield f"Warning: dataset {source.name}: {remark}{'' if remark.endswith('?') else '.'}"

    def _format(self, source: Source) -> str:
        read = [column for column in source.layout.read.values() if column in self.columns]
        described = source.layout.kind + (
            f" from the column{'s' if read[1:] else ''} {', '.join(read)}" if read else ""
        )
        if source.recognised and (unread := self._unread(source)):
            described += f" (not reading {', '.join(unread[:COLUMNS_SHOWN])})"
        return f"recognised as {described}" if source.recognised else described

    def _unread(self, source: Source) -> list[str]:
        if source.layout.kind == "token ids":
            return []
        return [name for name, filled in self.columns.items() if filled and name not in source.layout.read.values()]

    def _about_columns(self, source: Source) -> Iterator[str]:
        if source.layout.thinking_switch:
            yield "`formatting: openai` adds `detailed thinking off` to system prompts, as in LLaMA-Factory"
        if source.layout.kind not in ("conversations", "preference pairs"):
            for meaning in SEEN:
                if self.columns.get(meaning) and meaning not in source.layout.media:
                    yield f"it leaves out {refusal_of(meaning).removesuffix('.')}"
            return
        if source.recognised:
            for meaning in ("prompt", "response"):
                rivals = [name for name in self._unread(source) if name.strip().lower() in USUAL_COLUMNS[meaning]]
                if rivals and (column := source.layout.columns.get(meaning)):
                    yield f"`{column}` is the {meaning}, and `{rivals[0]}` is not read. {INFO_FILE} can map it"
            return
        for meaning in ("query", "system", "history", "tools", *SEEN):
            column, usual = source.layout.read.get(meaning), USUAL_COLUMNS.get(meaning, [meaning])[0]
            if column is None and usual in self._unread(source):
                yield f'its rows have `{usual}`, which is not read. To use it, map "{meaning}": "{usual}" in `columns`'
            elif column not in (None, usual) and column not in self.columns:
                yield f"no row has the column `{column}`, which is mapped to `{meaning}`"


class Facts(BaseModel):
    """What building a store of tokens found out."""

    tallies: list[Tally] = []
    bos_id: int | None = None
    notices: list[str] = []
    stop_token: tuple[str, int] | None = None
    tokenizer_changes: dict[str, str] = {}
