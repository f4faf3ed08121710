"""Turns pre-training texts into ids with the model's own tokenizer."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ..errors import UserError
from .rows import Ids
from .tokenizer_kinds import open_tokenizer

# Pre-training has no chat markup, so all that a template decides is the token after each text. None: the tokenizer's.
TEXT_ENDINGS: dict[str, str | None] = {
    **dict.fromkeys(["default", "empty", "vanilla", "alpaca", "llama2", "llama2_zh", "baichuan", "baichuan2"]),
    **dict.fromkeys(["qwen", "qwen3", "qwen3_nothink"], "<|im_end|>"),
    "llama3": "<|end_of_text|>",
}

# The tokenizer spreads one call over all cores. These keep a call large enough for that, and its memory small.
CHARACTERS_PER_CALL = 2**22
TEXTS_PER_CALL = 2**14


class TextEncoder:
    def __init__(self, model_folder: Path, template: str | None, vocabulary_size: int) -> None:
        self._folder, self._vocabulary_size = model_folder, vocabulary_size
        self._tokenizer = open_tokenizer(model_folder)
        ending = (TEXT_ENDINGS[template] if template else None) or self._tokenizer.eos_token
        if not ending or not self._tokenizer.has_token(ending):
            raise UserError(
                f"Texts must end with {ending or 'an EOS token'}, which the tokenizer in {model_folder} lacks. "
                "Choose the model's own `template`, or none, and set eos_token in tokenizer_config.json."
            )
        self._ending = ending
        self.bos_id = self._tokenizer.added_bos_id

    def encode(self, texts: Iterable[str]) -> Iterator[Ids]:
        for batch in _batches(texts):
            for ids in self._tokenizer.encode([text + self._ending for text in batch]):
                if (largest := max(ids)) >= self._vocabulary_size:
                    raise UserError(
                        f"The tokenizer in {self._folder} gives id {largest}, but the model has only "
                        f"{self._vocabulary_size} embeddings. Use the tokenizer that belongs to this model."
                    )
                yield np.array(ids, dtype=np.int32)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(texts)
    while True:
        batch, characters = [], 0
        for text in itertools.islice(remaining, TEXTS_PER_CALL):
            batch.append(text)
            characters += len(text)
            if characters >= CHARACTERS_PER_CALL:
                break
        if not batch:
            return
        yield batch
