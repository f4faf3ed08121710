"""`shardline export`."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ..checkpoints_tools.convert import merge
from ..checkpoints_tools.hf_folder import CONFIG, MODEL_CARD, companion_files, locate_model
from ..checkpoints_tools.stored_model import open_stored_model, warnings_about
from ..checkpoints_tools.weights import dtype_name, dtype_named
from ..corpus.saved_tokenizer import template_files
from ..training.display import Display
from ..training.keys import read_export_settings
from ..training.method import open_adapters
from .arguments import read_job
from .checkpoints import phases


def run_export(arguments: Sequence[str]) -> None:
    settings, notices = read_export_settings(read_job(arguments))
    name, cache_dir, display = settings.model_name_or_path, settings.cache_dir, Display(visible=True)
    folder = locate_model(name, weights=True, revision=settings.model_revision, cache_dir=cache_dir)
    model = open_stored_model([folder], settings.model_family)
    display.say(*notices, *warnings_about(model.weights, folder))
    adapters = open_adapters(settings.adapter_name_or_path, model.architecture, cache_dir)

    companions = model.companions()
    if adapters:
        companions.pop(MODEL_CARD, None)
    if settings.template:
        companions |= template_files(folder, settings.template, settings.default_system)
    elif adapters:
        companions |= {
            path.name: path.read_bytes() for path in companion_files(adapters[-1].folder) if path.name != CONFIG
        }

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
