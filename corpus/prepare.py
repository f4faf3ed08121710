"""From a job's datasets to its examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from ..checkpoints_tools.hf_folder import companion_files
from ..errors import UserError
from .cache import TokenStore, TokenStream, cached_tokens
from .examples import Examples, PackedTexts, SeparateTexts, TokenRows
from .rows import example_of, holds_token_ids, read_sources, text_of
from .settings import CorpusSettings
from .sources import Source, find_sources
from .tokenizer import TextEncoder
from .tokenizer_kinds import LIBRARIES


@dataclass(frozen=True)
class Corpus:
    train: Examples
    validation: Examples | None
    notices: list[str]
    stop_token: tuple[str, int] | None
    tokenizer_changes: dict[str, bytes]


def check_datasets(settings: CorpusSettings) -> None:
    sources = find_sources(settings.dataset, Path(settings.dataset_dir).expanduser())
    if not holds_token_ids(sources) and settings.stage != "pt":
        raise UserError("`stage` is sft (the default), which takes only rows of input_ids. For text, set `stage: pt`.")


def prepare_corpus(
    settings: CorpusSettings, model_folder: Path, vocabulary_size: int, on_progress: Callable[[int, int], None]
) -> Corpus:
    sources = find_sources(settings.dataset, Path(settings.dataset_dir).expanduser())
    total, done = sum(file.stat().st_size for source in sources for file in source.files), 0

    def on_bytes(count: int) -> None:
        nonlocal done
        done += count
        on_progress(done, total)

    return Corpus(prepare_examples(sources, settings, model_folder, vocabulary_size, on_bytes), None, [], None, {})


def prepare_examples(
    sources: Sequence[Source],
    settings: CorpusSettings,
    model_folder: Path,
    vocabulary_size: int,
    on_bytes: Callable[[int], None],
) -> Examples:
    """`on_bytes` reports progress through the files, in the process that tokenises."""

    def build() -> TokenStream:
        records = read_sources(sources, settings.max_samples, on_bytes)
        if holds_token_ids(sources):
            return TokenStream(example_of(record, vocabulary_size) for _, record in records)
        encoder = TextEncoder(model_folder, settings.template, vocabulary_size)
        texts = (text_of(source, record) for source, record in records)
        return TokenStream(((ids, None) for ids in encoder.encode(texts)), encoder.bos_id)

    files = [*(file for source in sources for file in source.files), *companion_files(model_folder)]
    libraries = list(map(version, LIBRARIES))
    options = [repr(sources), settings.max_samples, settings.template, vocabulary_size, libraries]
    store = cached_tokens(files, options, build)
    return _text_examples(store, settings) if store.labels is None else _token_rows(store, settings)


def _token_rows(store: TokenStore, settings: CorpusSettings) -> Examples:
    examples = TokenRows(store)
    if settings.packing:
        raise UserError("Rows of input_ids are taken as they are, one example a row. Remove `packing`.")
    if store.rows_without_labels == len(examples):
        raise UserError("No row has a label to predict: after the first token, every label is -100. Check `labels`.")
    return examples


def _text_examples(store: TokenStore, settings: CorpusSettings) -> Examples:
    if settings.packing is False:
        examples: Examples = SeparateTexts(store, settings.cutoff_len)
    else:
        # LLaMA-Factory takes one token off only where `packing: true` is written out.
        length = settings.cutoff_len - 1 if settings.packing else settings.cutoff_len
        workers = settings.preprocessing_num_workers or 1
        examples = PackedTexts(store, length, settings.preprocessing_batch_size, workers)
    if not len(examples) or examples.longest < 2:
        raise UserError(
            f"The data gives nothing to train on: {examples.account()}. Add text, lower `cutoff_len`, raise "
            "`preprocessing_batch_size`, or set `packing: false`."
        )
    return examples
