"""`shardline export`."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ..checkpoints_tools.convert import merge
from ..checkpoints_tools.hf_folder import CONFIG, MODEL_CARD, companion_files, locate_model
from ..checkpoints_tools.stored_model import StoredModel, open_stored_model, warnings_about
from ..checkpoints_tools.weights import dtype_name, dtype_named
from ..corpus.own_format import TEMPLATE_FILE, own_template
from ..corpus.saved_tokenizer import prompts_alike, stopping_as, template_files
from ..corpus.tokenizer_kinds import open_tokenizer
from ..training.display import Display
from ..training.keys import read_export_settings
from ..training.method import open_adapters
from ..training.method_keys import ExportSettings
from .arguments import read_job
from .checkpoints import phases


def run_export(arguments: Sequence[str]) -> None:
    settings, notices = read_export_settings(read_job(arguments))
    name, cache_dir, display = settings.model_name_or_path, settings.cache_dir, Display(visible=True)
    folder = locate_model(name, weights=True, revision=settings.model_revision, cache_dir=cache_dir)
    model = open_stored_model([folder], settings.model_family)
    display.say(*notices, *warnings_about(model.weights, folder))
    adapters = open_adapters(settings.adapter_name_or_path, model.architecture, cache_dir)

    companions = _companions(settings, model, adapters[-1].folder if adapters else None, display)
    dtype = None if settings.infer_dtype == "auto" else dtype_named(settings.infer_dtype)
    if not dtype and model.weights.tensors[f"{model.architecture.names.embedding}.weight"].dtype == "float32":
        dtype = torch.bfloat16
        display.say("The model is float32, and is written as bfloat16. `infer_dtype: float32` would keep it.")
    if any(adapter.tuning.unties for adapter in adapters):
        display.say("The adapter has its own embedding or head, so the two are no longer tied.")
    out = Path(settings.export_dir).expanduser()
    with phases() as phase:
        merge(model, out, dtype, phase("Exporting"), adapters, companions, round(settings.export_size * 1e9))
    merged = "".join(f" + {adapter.folder}" for adapter in adapters)
    display.say(f"Wrote {name}{merged} to {out}" + (f", in {dtype_name(dtype)}" if dtype else ""))


def _companions(
    settings: ExportSettings, model: StoredModel, adapter: Path | None, display: Display
) -> dict[str, bytes]:
    """The tokenizer is the one that the job's keys make of the model's, or else the last adapter's."""
    files, folder = model.companions(), model.folders[0]
    trained_with = own_template(adapter) if adapter else None
    if adapter:
        files.pop(MODEL_CARD, None)
    if settings.template or settings.default_system:
        files |= template_files(folder, settings.template, settings.default_system)
        written = files[TEMPLATE_FILE].decode() if TEMPLATE_FILE in files else own_template(folder)
        if (
            trained_with
            and trained_with != own_template(folder)
            and not prompts_alike(written, trained_with, open_tokenizer(folder))
        ):
            display.say(
                f"Warning: the export prompts in other words than the chat template in {adapter}. Give the `template` "
                "and `default_system` of training, or leave both out to keep that one."
            )
    elif adapter:
        if trained_with:
            files.pop(TEMPLATE_FILE, None)  # it would win over one in the adapter's tokenizer_config.json
        files |= {path.name: path.read_bytes() for path in companion_files(adapter) if path.name != CONFIG}
        files |= stopping_as(folder, adapter)
    return files
