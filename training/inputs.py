"""Opens and checks what a job names: its model and its data. No rank talks to another here."""

from dataclasses import dataclass
from pathlib import Path

import torch

from ..checkpoints_tools import stored_model
from ..checkpoints_tools.hf_folder import CONFIG, companion_files, locate_model
from ..checkpoints_tools.weights import SourceTensor, Weights, dtype_name, unused_tensors
from ..corpus.examples import Examples
from ..corpus.prepare import CorpusSettings, prepare_examples
from ..corpus.rows import holds_token_ids
from ..corpus.sources import Source, find_sources
from ..errors import UserError
from ..models.architecture import Architecture
from ..models.shards import tensor_shapes
from .display import Display
from .resume_choice import Checkpoint
from .settings import Settings


@dataclass(frozen=True)
class Model:
    folder: Path
    architecture: Architecture
    companions: dict[str, bytes]  # read at the start, so that checkpoints and the export do not need the folder


def open_model(settings: Settings, resumed: Checkpoint | None, node: int, display: Display) -> Model:
    """All but the weights, which may take an hour to download. A checkpoint stands in for a model that is gone."""
    try:
        folder = _locate(settings, weights=False)
    except UserError:
        here = resumed.folders_on(node) if resumed else []
        if (stand_in := next((path for path in here if (path / CONFIG).is_file()), None)) is None:
            raise
        folder = stand_in
        display.say(f"{settings.model_name_or_path} was not found, so the config and tokenizer are {folder}'s.")
    likely_family = resumed.first.family if resumed else None
    architecture = stored_model.open_architecture(folder, settings.model_family, likely_family)
    return Model(folder, architecture, {path.name: path.read_bytes() for path in companion_files(folder)})


def open_weights(settings: Settings, model: Model, display: Display) -> Weights | None:
    """None for random ones."""
    if settings.train_from_scratch:
        return None
    weights = stored_model.open_weights([_locate(settings, weights=True)], model.architecture)
    display.say(*stored_model.warnings_about(weights, model.folder))
    if unused := unused_tensors(weights, model.architecture):
        display.say(
            f"Warning: {len(unused)} stored tensors, such as {unused[0]}, are not part of the model in {CONFIG}. "
            "They are neither trained nor saved."
        )
    return weights


def plain_tensors(model: Model, dtype: torch.dtype) -> dict[str, SourceTensor]:
    """The model's tensors in one type, and a tied matrix once."""
    shapes = tensor_shapes(model.architecture)
    return {name: SourceTensor(shape, dtype_name(dtype), (name,)) for name, shape in shapes.items()}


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


def _locate(settings: Settings, weights: bool) -> Path:
    return locate_model(
        settings.model_name_or_path, weights=weights, revision=settings.model_revision, cache_dir=settings.cache_dir
    )
