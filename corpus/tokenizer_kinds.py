"""Opens a model's tokenizer. Qwen-1's and Baichuan's come as code, which is never run: their files are read instead."""

import base64
import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from ..checkpoints_tools.hf_folder import CONFIG, read_json_object, refuse_lfs_pointer
from ..errors import UserError

LIBRARIES = ("transformers", "tokenizers", "tiktoken", "sentencepiece")

_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_TOKENS = 151643
_QWEN_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205))]
_SENTENCEPIECE_TOKENS: dict[str, Any] = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


class Tokenizer(Protocol):
    eos_token: str | None
    added_bos_id: int | None  # None if the tokenizer puts no BOS before a text

    def has_token(self, token: str) -> bool: ...

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Adds nothing. The text of a special token becomes its id."""


def open_tokenizer(folder: Path) -> Tokenizer:
    remedy = "Put the model's tokenizer files there, or train on rows of input_ids."
    config = _optional_json(folder / "tokenizer_config.json")
    named = str(config.get("tokenizer_class") or _optional_json(folder / CONFIG).get("model_type"))
    files = ("tokenizer.json", "qwen.tiktoken", "tokenizer.model", "vocab.json")
    present = [name for name in files if (folder / name).is_file()]
    if not present:  # transformers would make an empty tokenizer and say nothing
        raise UserError(f"{folder} has no tokenizer. {remedy}")
    refuse_lfs_pointer(folder / present[0])
    try:
        if named.lower().startswith("baichuan") and "tokenizer.model" in present:
            return BaichuanTokenizer(folder, config)
        if "qwen.tiktoken" in present and (named == "QWenTokenizer" or present[0] == "qwen.tiktoken"):
            return Qwen1Tokenizer(folder, config)
        return TransformersTokenizer(folder, config)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise UserError(f"The tokenizer in {folder} does not load ({error}). {remedy}") from None


class TransformersTokenizer:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        from transformers import AutoTokenizer, LlamaTokenizer

        named = str(config.get("tokenizer_class"))
        self._tokenizer: Any
        if named == "LLaMATokenizer":  # the first community conversions, which also left the special tokens empty
            self._tokenizer = LlamaTokenizer.from_pretrained(folder, **_SENTENCEPIECE_TOKENS)
        else:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.eos_token: str | None = self._tokenizer.eos_token
        # Read from the file, because transformers 5 drops `add_bos_token` while loading.
        adds_bos = config.get("add_bos_token", named.lower().startswith("llamatokenizer"))
        self.added_bos_id: int | None = self._tokenizer.bos_token_id if adds_bos else None

    def has_token(self, token: str) -> bool:
        return token in self._tokenizer.get_vocab()

    def encode(self, texts: list[str]) -> list[list[int]]:
        only_ids = {"return_attention_mask": False, "return_token_type_ids": False}
        return list(self._tokenizer(texts, add_special_tokens=False, verbose=False, **only_ids)["input_ids"])


class Qwen1Tokenizer:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        import tiktoken

        # tiktoken's own reader would keep a copy by path, and give that back after the file has changed.
        lines = filter(None, map(bytes.split, (folder / "qwen.tiktoken").read_bytes().splitlines()))
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        if not all(bytes([byte]) in ranks for byte in range(256)):
            raise ValueError("qwen.tiktoken lacks single bytes")
        if len(ranks) < _QWEN_TOKENS <= _optional_json(folder / CONFIG).get("vocab_size", 0):
            raise ValueError(f"qwen.tiktoken is cut off: it has {len(ranks):,} of {_QWEN_TOKENS:,} lines")
        self._special = {token: len(ranks) + index for index, token in enumerate(_QWEN_SPECIAL_TOKENS)}
        self._encoding = tiktoken.Encoding(
            "qwen", pat_str=_QWEN_PATTERN, mergeable_ranks=ranks, special_tokens=self._special
        )
        self.eos_token: str | None = _token_text(config.get("eos_token")) or _QWEN_SPECIAL_TOKENS[0]
        self.added_bos_id: int | None = None

    def has_token(self, token: str) -> bool:
        return token in self._special

    def encode(self, texts: list[str]) -> list[list[int]]:
        composed = [unicodedata.normalize("NFC", text) for text in texts]
        with ThreadPoolExecutor() as threads:
            return list(threads.map(self._encode_one, composed))

    def _encode_one(self, text: str) -> list[int]:
        try:
            return self._encoding.encode(text, allowed_special="all")
        except ValueError as error:
            raise UserError(
                f"Qwen's tokenizer fails on the text of {len(text):,} characters that starts {text.strip()[:60]!r} "
                f"({error}). A very long run of spaces does that: remove it."
            ) from None


class BaichuanTokenizer:
    """Plain SentencePiece between the special tokens. Llama's tokenizer class would add a leading space."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model = SentencePieceProcessor(model_proto=(folder / "tokenizer.model").read_bytes())
        self._special: dict[str, int] = {
            **{token: self._model.piece_to_id(token) for token in _SENTENCEPIECE_TOKENS.values()},
            **_optional_json(folder / "added_tokens.json"),
            **{token["content"]: int(index) for index, token in config.get("added_tokens_decoder", {}).items()},
        }
        longest_first = sorted(self._special, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self.eos_token: str | None = _token_text(config.get("eos_token")) or "</s>"
        self.added_bos_id: int | None = self._special["<s>"] if config.get("add_bos_token", True) else None

    def has_token(self, token: str) -> bool:
        return token in self._special

    def encode(self, texts: list[str]) -> list[list[int]]:
        parts_by_text = [self._splitter.split(text) for text in texts]
        plain = iter(self._model.encode([part for parts in parts_by_text for part in parts[::2]]))
        encoded = []
        for parts in parts_by_text:
            ids = list(next(plain))
            for token in parts[1::2]:
                ids += [self._special[token], *next(plain)]
            encoded.append(ids)
        return encoded


def _token_text(token: Any) -> str | None:
    """tokenizer_config.json has a token as text, or as an object with options."""
    text: str | None = token["content"] if isinstance(token, dict) else token
    return text


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}
