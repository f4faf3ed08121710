"""Opens and checks what a job names: its model, its data and its output folder. No rank talks to another here."""

import functools
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..checkpoints_tools.hf_folder import CONFIG, companion_files, locate_model, read_json_object
from ..checkpoints_tools.hf_reader import HFWeights
from ..checkpoints_tools.hf_writer import holds_weights
from ..corpus.examples import Examples
from ..corpus.prepare import CorpusSettings, prepare_examples
from ..corpus.rows import holds_token_ids
from ..corpus.sources import Source, find_sources
from ..errors import UserError
from ..models.architecture import Architecture, read_architecture
from ..models.random_weights import random_piece
from ..models.shards import parameter_count
from ..parallel.shards import PieceReader
from .display import Display
from .settings import Settings


@dataclass(frozen=True)
class Model:
    folder: Path
    architecture: Architecture
    companions: dict[str, bytes]  # read at the start, so that the export does not need the folder


def open_model(settings: Settings) -> Model:
    """Everything but the weights, which may take an hour to download."""
    folder = _locate(settings, weights=False)
    architecture = read_architecture(read_json_object(folder / CONFIG), str(folder / CONFIG))
    return Model(folder, architecture, {path.name: path.read_bytes() for path in companion_files(folder)})


def open_weights(settings: Settings, model: Model, display: Display) -> tuple[PieceReader, str]:
    """A reader, and a fingerprint for comparing nodes."""
    if settings.train_from_scratch:
        return functools.partial(random_piece, model.architecture, settings.seed), "random"
    weights = HFWeights(_locate(settings, weights=True), model.architecture)
    if weights.unused:
        display.say(
            f"Warning: {len(weights.unused)} stored tensors, such as {weights.unused[0]}, are not part of the model in "
            f"{CONFIG}. They are neither trained nor saved."
        )
    return weights.read, weights.fingerprint()


def open_sources(settings: Settings) -> list[Source]:
    sources = find_sources(settings.dataset, Path(settings.dataset_dir).expanduser())
    if settings.stage != "pt" and not holds_token_ids(sources):
        raise UserError("`stage` is sft (the default), which takes only rows of input_ids. For text, set `stage: pt`.")
    return sources


def open_examples(settings: Settings, sources: list[Source], model: Model, display: Display) -> Examples:
    corpus = CorpusSettings(**settings.model_dump(include=set(CorpusSettings.__dataclass_fields__)))
    total = sum(file.stat().st_size for source in sources for file in source.files)
    done = shown = 0
    with display.progress("Tokenising", total) as update:

        def on_bytes(count: int) -> None:
            nonlocal done, shown
            done += count
            if not shown or done - shown >= 2**20:
                shown = done
                update(done, f"{done / 1e6:,.1f} of {total / 1e6:,.1f} MB", False)

        return prepare_examples(sources, corpus, model.folder, model.architecture.vocabulary_size, on_bytes)


def check_output_folder(settings: Settings, model: Model) -> None:
    """Makes the folder and writes to it now, and not for the first time after a week of training."""
    folder = settings.output_path
    if folder.resolve() == model.folder.resolve():
        raise UserError(f"output_dir is the model's own folder, {folder}. Choose another, to keep the original.")
    if not settings.overwrite_output_dir and holds_weights(folder):
        raise UserError(
            f"{folder} already holds a model. Choose another output_dir, or set `overwrite_output_dir: true`."
        )
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{folder} holds an adapter, which transformers would load instead. Choose another output_dir.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {folder}: {error.strerror}. Choose another.") from None
    needed, free = parameter_count(model.architecture) * settings.dtype.itemsize, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The trained model will take {needed / 1e9:,.1f} GB, and the disk of output_dir {folder} has "
            f"{free / 1e9:,.1f} GB free. Make room, or choose another."
        )


def _locate(settings: Settings, weights: bool) -> Path:
    return locate_model(
        settings.model_name_or_path, weights=weights, revision=settings.model_revision, cache_dir=settings.cache_dir
    )
