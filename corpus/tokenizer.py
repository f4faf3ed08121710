"""Turns pre-training texts into ids with the model's own tokenizer."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ..checkpoints_tools.hf_folder import read_json_object
from ..errors import UserError
from .rows import Ids

# Pre-training has no chat markup, so all that a template decides is the token after each text. None: the tokenizer's.
TEXT_ENDINGS: dict[str, str | None] = {
    **dict.fromkeys(["default", "empty", "vanilla", "alpaca", "llama2", "llama2_zh"]),
    **dict.fromkeys(["qwen", "qwen3", "qwen3_nothink"], "<|im_end|>"),
    "llama3": "<|end_of_text|>",
}

# The tokenizer spreads one call over all cores. These keep a call large enough for that, and its memory small.
CHARACTERS_PER_CALL = 2**22
TEXTS_PER_CALL = 2**14


class TextEncoder:
    def __init__(self, model_folder: Path, template: str | None, vocabulary_size: int) -> None:
        from transformers import AutoTokenizer

        self._folder, self._vocabulary_size = model_folder, vocabulary_size
        remedy = "Put the model's tokenizer files there, or train on rows of input_ids."
        # Given no files, transformers makes an empty tokenizer and says nothing.
        if not any((model_folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise UserError(f"{model_folder} has no tokenizer. {remedy}")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise UserError(f"The tokenizer in {model_folder} does not load ({error}). {remedy}") from None
        ending = (TEXT_ENDINGS[template] if template else None) or self._tokenizer.eos_token
        if ending not in self._tokenizer.get_vocab():
            raise UserError(
                f"Texts must end with {ending or 'an EOS token'}, which the tokenizer in {model_folder} lacks. "
                "Choose the model's own `template`, or none, and set eos_token in tokenizer_config.json."
            )
        self._ending = str(ending)
        self.bos_id: int | None = self._tokenizer.bos_token_id if _adds_bos(model_folder) else None

    def encode(self, texts: Iterable[str]) -> Iterator[Ids]:
        for batch in _batches(texts):
            encoded = self._tokenizer(
                [text + self._ending for text in batch],
                add_special_tokens=False,
                return_attention_mask=False,
                return_token_type_ids=False,
                verbose=False,
            )
            for ids in encoded["input_ids"]:
                if (largest := max(ids)) >= self._vocabulary_size:
                    raise UserError(
                        f"The tokenizer in {self._folder} gives id {largest}, but the model has only "
                        f"{self._vocabulary_size} embeddings. Use the tokenizer that belongs to this model."
                    )
                yield np.array(ids, dtype=np.int32)


def _adds_bos(model_folder: Path) -> bool:
    """Read from the file, because transformers 5 drops `add_bos_token` while loading."""
    path = model_folder / "tokenizer_config.json"
    config = read_json_object(path) if path.is_file() else {}
    return bool(config.get("add_bos_token", str(config.get("tokenizer_class")).startswith("LlamaTokenizer")))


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
