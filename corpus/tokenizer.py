"""Turns texts into ids with the model's own tokenizer, many in one call."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..errors import UserError
from .rows import Ids
from .templates import TEMPLATES
from .tokenizer_kinds import open_tokenizer

# The tokenizer spreads one call over all cores. These keep a call large enough for that, and its memory small.
CHARACTERS_PER_CALL = 2**22
TEXTS_PER_CALL = 2**14

Item = TypeVar("Item")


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
        for batch in batches(texts, len):
            for ids in self._tokenizer.encode([text + self._ending for text in batch]):
                require_embedding(max(ids), self._vocabulary_size, self._folder)
                yield np.array(ids, dtype=np.int32)


def require_embedding(largest_id: int, vocabulary_size: int, model_folder: Path) -> None:
    if largest_id >= vocabulary_size:
        raise UserError(
            f"The tokenizer in {model_folder} gives id {largest_id}, but the model has only "
            f"{vocabulary_size} embeddings. Use the tokenizer that belongs to this model."
        )


def batches(items: Iterable[Item], characters_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    remaining = iter(items)
    while True:
        batch, characters = [], 0
        for item in itertools.islice(remaining, TEXTS_PER_CALL):
            batch.append(item)
            characters += characters_of(item)
            if characters >= CHARACTERS_PER_CALL:
                break
        if not batch:
            return
        yield batch
