"""`tokenized_path`: prepared examples as a folder that LLaMA-Factory reads and writes too."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError
from .batches.examples import Examples
from .datasets.sources import Source, id_schema, records_of
from .media.saved_media import SavedMedia
from .readers.saved_dataset import Columns, save_splits, saved_splits
from .rows.schema import holds_token_ids
from .settings import CorpusSettings

_ORIGIN_FILE = "prepared-from.txt"
# Saved examples are taken as they are. The keys of the markup still decide the saved tokenizer.
_SUPERSEDED_KEYS = (
    *("dataset", "eval_dataset", "cutoff_len", "max_samples", "val_size", "mix_strategy", "interleave_probs"),
    *("packing", "neat_packing", "train_on_prompt", "mask_history", "response_column", "max_dropped_ratio"),
)


def saved_folder(settings: CorpusSettings) -> Path | None:
    return Path(settings.tokenized_path).expanduser() if settings.tokenized_path else None


def saved_sources(settings: CorpusSettings, sees: bool = False) -> tuple[list[Source], list[Source]] | None:
    """For training and for validation. None if there is no saved data."""
    folder = saved_folder(settings)
    if folder is None or not (splits := saved_splits(folder)):
        if not settings.dataset:
            raise UserError(f"`tokenized_path` {folder} holds no data. Correct it, or set `dataset` to fill it.")
        return None
    sources = {}
    for name, files in splits.items():
        if (name == "train" or name.startswith("validation")) and (first := next(records_of(files), None)):
            if not holds_token_ids(first.fields):
                raise UserError(f"`tokenized_path` {folder} has no input_ids. Give it as `dataset` instead.")
            sources[name] = Source(f"{folder} ({name})", files, id_schema(str(folder), first, settings.wanted, sees))
    if "train" not in sources:
        raise UserError(
            f"`tokenized_path` {folder} has no rows in a split `train`, only {list(splits)}. Save it again."
        )
    return [sources.pop("train")], list(sources.values())


def save(folder: Path, splits: Mapping[str, Examples], paired: bool, notices: Sequence[str]) -> None:
    media = SavedMedia(splits.values())
    save_splits(folder, {name: _rows(examples, paired, media) for name, examples in splits.items()}, media.types)
    # The rank that prints may come later, and never see the rows that were dropped.
    with contextlib.suppress(OSError), (folder / _ORIGIN_FILE).open("x", encoding="utf-8", errors="replace") as file:
        file.write("\n".join(notices) + "\n")


def about_saved(settings: CorpusSettings, template_notices: Sequence[str]) -> Iterator[str]:
    folder = saved_folder(settings)
    assert folder is not None
    unused = [key for key in _SUPERSEDED_KEYS if getattr(settings, key) != CorpusSettings.model_fields[key].default]
    remark = f" While they are there, {', '.join(unused)} and the data files have no effect on them." if unused else ""
    yield f"The examples are those saved in {folder}.{remark}"
    with contextlib.suppress(OSError):
        origin = (folder / _ORIGIN_FILE).read_text(encoding="utf-8", errors="replace")
        yield from (f"  When saved: {line}" for line in origin.splitlines())
        for key, opening in (("template", "Template: "), ("`enable_thinking`", "Thinking: ")):
            then, now = (
                {line for line in lines if line.startswith(opening)}
                for lines in (origin.splitlines(), template_notices)
            )
            if then and now and then != now:
                yield f"Warning: they were made with another {key}. Set that one, or a new `tokenized_path`."


def _rows(examples: Examples, paired: bool, media: SavedMedia) -> Iterator[Columns]:
    for item in examples:
        groups = {"chosen_": item[:1], "rejected_": item[1:]} if paired else {"": item}
        row: Columns = {}
        for prefix, sequences in groups.items():
            numbers = np.repeat(np.arange(len(sequences)) + 1, [len(example.ids) for example in sequences])
            row[f"{prefix}input_ids"] = np.concatenate([example.ids for example in sequences]).tolist()
            row[f"{prefix}attention_mask"] = numbers.tolist()
            row[f"{prefix}labels"] = np.concatenate([example.labels for example in sequences]).tolist()
        yield row | media.cells(item[:1] if paired else item)
