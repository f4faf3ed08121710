"""Turns texts into ids with the model's own tokenizer, many in one call."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from ..readers.record import Item, batched
from ..rows.example import Ids
from .templates import TEMPLATES
from .tokenizer_kinds import open_tokenizer

# The tokenizer spreads one call over all cores. These keep a call large enough for that, and its memory small.
CHARACTERS_PER_CALL = 2**20
TEXTS_PER_CALL = 2**12

SECTION_CHARACTERS = 2**18
CONTEXT_CHARACTERS = 256
LONGEST_SECTION = 2**24

_WORD_END = re.compile(r"\w(?=[ \n,.\u3002\uff0c])")


class _Section(NamedTuple):
    text: str  # starts with the end of the section before, so that it is not tokenised as the start of a text
    overlap: int  # the tokens of that
    is_last: bool


class TextEncoder:
    """Pre-training has no chat markup, so all that a template decides is the token after each text."""

    def __init__(self, model_folder: Path, template: str | None, vocabulary_size: int) -> None:
        self._folder, self._vocabulary_size = model_folder, vocabulary_size
        self._tokenizer = open_tokenizer(model_folder)
        chosen = TEMPLATES[template or "empty"]
        ending = chosen.text_ending or chosen.eos or self._tokenizer.eos_token
        if not ending or self._tokenizer.id_of(ending) is None:
            raise UserError(
                f"Texts must end with {ending or 'an EOS token'}, which the tokenizer in {model_folder} lacks. "
                "Choose the model's own `template`, or none, and set eos_token in tokenizer_config.json."
            )
        self._ending = ending
        self.bos_id = self._tokenizer.added_bos_id

    def encode(self, texts: Iterable[str]) -> Iterator[Ids]:
        sections = (section for text in texts for section in self._sections(text + self._ending))
        parts = []
        for batch in batches(sections, lambda section: len(section.text)):
            for section, ids in zip(batch, self._tokenizer.encode([section.text for section in batch]), strict=True):
                require_embedding(max(ids), self._vocabulary_size, self._folder)
                parts.append(np.array(ids[section.overlap :], dtype=np.int32))
                if section.is_last:
                    yield np.concatenate(parts)
                    parts = []

    def _sections(self, text: str) -> Iterator[_Section]:
        """A tokenizer takes a hundred bytes a character, and one core a text. So a long text is cut between words."""
        start = overlap = 0
        place = SECTION_CHARACTERS
        while len(text) > place and (found := _WORD_END.search(text, place, len(text) - CONTEXT_CHARACTERS)):
            cut, lead = found.end(), found.end() - CONTEXT_CHARACTERS
            before, across = self._tokenizer.encode([text[lead:cut], text[lead : cut + CONTEXT_CHARACTERS]])
            if across[: len(before)] == before:  # no token spans the cut
                yield _Section(_bounded(text[start:cut]), overlap, is_last=False)
                start, overlap = lead, len(before)
            place = cut + (SECTION_CHARACTERS if start == lead else SECTION_CHARACTERS // 16)
        yield _Section(_bounded(text[start:]), overlap, is_last=True)


def _bounded(section: str) -> str:
    if len(section) > LONGEST_SECTION:
        raise UserError(
            f"A text has {len(section):,} characters without a break between words, from {section[:40]!r} on. "
            f"The limit is {LONGEST_SECTION:,}: split that row, or remove it."
        )
    return section


def require_embedding(largest_id: int, vocabulary_size: int, model_folder: Path) -> None:
    if largest_id >= vocabulary_size:
        raise UserError(
            f"The tokenizer in {model_folder} gives id {largest_id}, but the model has only "
            f"{vocabulary_size} embeddings. Use the tokenizer that belongs to this model."
        )


def batches(items: Iterable[Item], characters_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    return batched(items, characters_of, CHARACTERS_PER_CALL, TEXTS_PER_CALL)
