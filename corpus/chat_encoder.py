"""Turns the records of conversations into labelled sequences, and accounts for those that it drops."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from ..models.media import Medium
from .chat_format import ChatOptions, Pieces
from .conversations import conversations_of
from .files import Record
from .jinja import RenderError
from .labels import Labeller
from .layouts import Layout
from .media_rows import MediaRows, Sight
from .messages import BadRowError
from .own_format import TEMPLATE_FILE, choose_format, own_template
from .rows import Example, has_label
from .saved_tokenizer import GENERATION_CONFIG, changed_files
from .settings import CorpusSettings
from .tally import DROPPED_SHOWN, Facts, Tally
from .tokenizer import batches, require_embedding
from .tokenizer_kinds import open_tokenizer, optional_json


class _Draft(NamedTuple):
    where: str
    versions: list[list[Pieces]]  # the parts of one conversation, or of a chosen and a rejected one
    fault: str = ""
    media: Sequence[Medium] = ()

    def texts(self) -> Iterator[str]:
        return (piece for parts in self.versions for part in parts for piece in part if isinstance(piece, str))


class ChatEncoder:
    def __init__(
        self, settings: CorpusSettings, model_folder: Path, vocabulary_size: int, sight: Sight | None = None
    ) -> None:
        self._settings, self._folder, self._vocabulary_size = settings, model_folder, vocabulary_size
        self._tokenizer = open_tokenizer(model_folder)
        self._markers = sight.markers(self._tokenizer) if sight else {}
        forgets = (settings.mask_history or settings.stage == "dpo") and not settings.preserve_thinking
        options = ChatOptions(settings.default_system, settings.enable_thinking, forgets)
        self._format = choose_format(model_folder, self._tokenizer, settings.template, options)
        require_embedding(self._format.stop_token[1], vocabulary_size, model_folder)
        self._labeller = Labeller(
            limit=settings.cutoff_len - settings.packs_conversations,
            final_eos=self._format.stop_token[1] if self._format.efficient_eos else None,
            train_on_prompt=settings.train_on_prompt,
            mask_history=settings.mask_history,
        )

    def describe(self, facts: Facts) -> None:
        chat = self._format
        facts.stop_token = chat.stop_token
        facts.tokenizer_changes = changed_files(self._folder, self._tokenizer, chat)
        facts.notices.append(f"Template: {chat.description}. An answer ends with {chat.stop_token[0]}.")
        if own_template(self._folder) is None and self._settings.template is None:
            facts.notices.append(
                "Warning: the model has no chat template, so prompts and answers are joined with nothing between "
                "them. Set `template`."
            )
        elif own_template(self._folder) and TEMPLATE_FILE in facts.tokenizer_changes:
            facts.notices.append("The model's own chat template prompts differently, so the output gets this one.")
        if chat.drops_thoughts:
            facts.notices.append(
                "Warning: that template removes all thinking from answers. To learn it, set `template`."
            )
        marker = {"baichuan": "<reserved_102>", "baichuan2": "<reserved_106>"}.get(self._settings.template or "")
        stated = optional_json(self._folder / GENERATION_CONFIG).get("user_token_id")
        if marker and stated is not None and stated != self._tokenizer.id_of(marker):
            facts.notices.append(
                f"Warning: {marker} is not the model's user_token_id, {stated}. Use the other Baichuan `template`."
            )

    def encode(
        self, records: Iterable[Record], layout: Layout, media: MediaRows | None, tally: Tally, dropped: TextIO
    ) -> Iterator[tuple[Example, ...]]:
        """The sequences of each record: none if it is dropped."""
        drafts = (self._draft(record, layout, media) for record in records)
        for batch in batches(drafts, lambda draft: sum(map(len, draft.texts()))):
            texts = list(dict.fromkeys(text for draft in batch for text in draft.texts()))  # markup repeats
            encoded = dict(zip(texts, self._tokenizer.encode(texts), strict=True)) if texts else {}
            for draft in batch:
                try:
                    yield self._sequences(draft, encoded, media, tally)
                except BadRowError as fault:
                    line = f"{draft.where}: {fault}"
                    print(line, file=dropped)
                    tally.dropped += 1
                    tally.first_dropped += [line] if tally.dropped <= DROPPED_SHOWN else []
                    yield ()

    def _draft(self, record: Record, layout: Layout, media: MediaRows | None) -> _Draft:
        try:
            versions = list(map(self._format.parts, conversations_of(record.fields, layout)))
            if media is None:
                return _Draft(record.where, versions)
            versions = [[list(map(self._with_markers_spelled, part)) for part in parts] for parts in versions]
            return _Draft(record.where, versions, media=media.media_of(record))
        except BadRowError as fault:
            return _Draft(record.where, [], str(fault))
        except RenderError as error:
            return _Draft(record.where, [], f"the template fails on it ({error})")

    def _with_markers_spelled(self, piece: str | int) -> str | int:
        for marker, spelled in self._markers.items():
            piece = piece.replace(marker, spelled) if isinstance(piece, str) else piece
        return piece

    def _sequences(
        self, draft: _Draft, encoded: dict[str, list[int]], media: MediaRows | None, tally: Tally
    ) -> tuple[Example, ...]:
        if draft.fault:
            raise BadRowError(draft.fault)
        versions = [self._format.exchanges([_joined(part, encoded) for part in parts]) for parts in draft.versions]
        sequences, was_cut = self._labeller.label(
            [media.expanded(each, draft.media) for each in versions] if media else versions
        )
        if media:
            sequences = tuple(media.placed(example, draft.media) for example in sequences)
            tally.count_media(sequences[0].media)
            tally.media_cut_off += len(draft.media) - len(sequences[0].media)
        for example in sequences:
            require_embedding(int(example.ids.max()), self._vocabulary_size, self._folder)
        if was_cut:
            tally.cut += 1
        if not has_label(sequences[0]):
            tally.without_labels += 1
        if sequences[1:] and np.array_equal(sequences[0].ids, sequences[1].ids):
            tally.same_answers += 1
        return sequences


def as_in_json(record: Record, file_kind: str, layout: Layout) -> Record:
    """Undoes what a kind of file does to nested values."""
    if file_kind in (".parquet", ".arrow"):  # an object has the fields of all others in its column, as nulls
        return record._replace(fields=_without_nulls(record.fields))
    if file_kind in (".csv", ".tsv") and layout.kind == "preference pairs":  # a cell may be a message or just text
        cells = {column: _messages_in(cell, layout) for column, cell in record.fields.items()}
        return record._replace(fields=cells)
    return record


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _messages_in(cell: Any, layout: Layout) -> Any:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        parsed = json.loads(cell)
        first = parsed[0] if parsed and isinstance(parsed, list) else parsed
        if isinstance(first, dict) and layout.tags.role_in(first) is not None:
            return parsed
    return cell


def _joined(part: Pieces, encoded: dict[str, list[int]]) -> list[int]:
    ids: list[int] = []
    for piece in part:
        ids += encoded[piece] if isinstance(piece, str) else [piece]
    return ids
