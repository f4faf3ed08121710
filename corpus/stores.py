"""Streams datasets into stores of tokens, row for row: a dropped row keeps its place, as it does in LLaMA-Factory."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

from ..checkpoints_tools.hf_folder import companion_files
from ..errors import UserError
from .cache import Row, TokenStore, cached_folder, cached_tokens
from .chat_encoder import ChatEncoder, as_in_json
from .files import Record, file_kind, read_records
from .megatron import open_megatron
from .rows import has_label, sequences_of, text_of
from .settings import CorpusSettings
from .sources import Source
from .tally import Facts, Tally
from .tokenizer import TextEncoder
from .tokenizer_kinds import LIBRARIES

IDS_HASHED_AT_ONCE = 2**24
MOST_COLUMNS = 1000  # that a tally remembers

_CHAT_KEYS = {
    *("stage", "cutoff_len", "train_on_prompt", "mask_history"),
    *("default_system", "enable_thinking", "preserve_thinking"),
}


@dataclass(frozen=True)
class StoreMaker:
    settings: CorpusSettings
    model_folder: Path
    vocabulary_size: int
    on_bytes: Callable[[int], None]  # reports progress through the files, in the process that reads them
    saved: bool = False  # whether the sources are those of `tokenized_path`

    def stores(self, sources: Sequence[Source]) -> list[TokenStore]:
        """Their rows follow each other in the order of `sources`, which are all of one kind."""
        settings, kind = self.settings, sources[0].layout.kind
        if kind == "a Megatron corpus":
            return [self._megatron_store(source) for source in sources]
        options: list[object] = [repr(sources), settings.max_samples, settings.template, self.vocabulary_size]
        options += [self.saved, list(map(version, LIBRARIES))]
        if kind in ("conversations", "preference pairs"):
            options += [settings.model_dump(include=_CHAT_KEYS), settings.packs_conversations]
        build = {"text": self._texts, "token ids": self._ids}.get(kind, self._conversations)
        files = [*(file for source in sources for file in source.files), *companion_files(self.model_folder)]
        return [cached_tokens(files, options, lambda facts, dropped: build(sources, facts, dropped))]

    def _texts(self, sources: Sequence[Source], facts: Facts, _: TextIO) -> Iterator[Row]:
        encoder = TextEncoder(self.model_folder, self.settings.template, self.vocabulary_size)
        facts.bos_id = encoder.bos_id
        for source, _tally, records in self._read(sources, facts):
            for ids in encoder.encode(text_of(record, source.layout) for record in records):
                yield [(ids, None)]

    def _ids(self, sources: Sequence[Source], facts: Facts, _: TextIO) -> Iterator[Row]:
        for source, tally, records in self._read(sources, facts):
            for record in records:
                sequences = sequences_of(record, source.layout, self.vocabulary_size, self.saved)
                if self.settings.stage == "dpo" and not all(map(has_label, sequences)):
                    raise UserError(f"{record.where} has an answer with no label to predict. Remove that row.")
                tally.without_labels += not any(map(has_label, sequences))
                yield sequences

    def _conversations(self, sources: Sequence[Source], facts: Facts, dropped: TextIO) -> Iterator[Row]:
        encoder = ChatEncoder(self.settings, self.model_folder, self.vocabulary_size)
        encoder.describe(facts)
        for source, tally, records in self._read(sources, facts):
            yield from encoder.encode(records, source.layout, tally, dropped)
            if tally.dropped == tally.rows:
                listed = "".join(f"\n  {line}" for line in tally.first_dropped)
                raise UserError(
                    f"No row of dataset `{source.name}` can be used. Correct the rows or `columns`:{listed}"
                )
            if tally.dropped + tally.without_labels == tally.rows:
                raise UserError(f"No row of dataset `{source.name}` has a label within `cutoff_len`. Raise it.")

    def _read(self, sources: Sequence[Source], facts: Facts) -> Iterator[tuple[Source, Tally, Iterator[Record]]]:
        for source in sources:
            facts.tallies.append(tally := Tally())
            yield source, tally, self._records(source, tally)

    def _records(self, source: Source, tally: Tally) -> Iterator[Record]:
        chat = source.layout.kind in ("conversations", "preference pairs")
        records = ((file_kind(file), read_records(file)) for file in source.files)
        with_kinds = ((kind, record) for kind, of_file in records for record in of_file)
        rows, columns = 0, tally.columns
        # `num_samples` draws from all rows, and only then does `max_samples` count.
        for kind, record in itertools.islice(with_kinds, None if source.num_samples else self.settings.max_samples):
            self.on_bytes(record.size)
            rows += 1
            for column, value in record.fields.items():
                if not columns.get(column) and len(columns) < MOST_COLUMNS:
                    columns[column] = value not in (None, "", [])
            yield as_in_json(record, kind, source.layout) if chat else record
        tally.rows = rows

    def _megatron_store(self, source: Source) -> TokenStore:
        """Its ids stay where they are. Only their digest and their range are cached."""
        ids, offsets = open_megatron(source.files[0].with_suffix(""))

        def survey(_: Path) -> dict[str, Any]:
            digest, extremes = hashlib.sha256(ids.dtype.str.encode() + offsets.tobytes()), []
            for start in range(0, len(ids), IDS_HASHED_AT_ONCE):
                part = ids[start : start + IDS_HASHED_AT_ONCE]
                digest.update(part.data)
                extremes += [int(part.min()), int(part.max())]
                self.on_bytes(part.nbytes)
            return {"digest": digest.hexdigest(), "extremes": [min(extremes), max(extremes)]}

        _, summary = cached_folder(source.files, "megatron", survey)
        if outside := [value for value in summary["extremes"] if not 0 <= value < self.vocabulary_size]:
            raise UserError(
                f"{source.files[0]} holds id {outside[0]}, but the model's ids are 0 to {self.vocabulary_size - 1}. "
                "Tokenise it with this model's tokenizer."
            )
        return TokenStore(ids, None, offsets, None, summary["digest"], Facts(tallies=[Tally(rows=len(offsets) - 1)]))
