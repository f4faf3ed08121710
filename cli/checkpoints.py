"""`shardline convert`, `merge` and `verify`."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..checkpoints_tools.convert import convert, merge
from ..checkpoints_tools.hf_folder import locate_model
from ..checkpoints_tools.stored_model import StoredModel, open_stored_model, recorded_family, warnings_about
from ..checkpoints_tools.verify import Comparison, compare
from ..checkpoints_tools.weights import Progress, dtype_name, dtype_named
from ..errors import UserError
from ..models.shards import parameter_count
from ..planner.search.layouts import split_layers, stages_of_node
from ..runtime.display import Display

TYPICAL_EXAMPLE_TOKENS = 2048  # for partitioning layers as a job would
LISTED_DIFFERENCES = 10

_say = Display(visible=True).say


def run_convert(options: argparse.Namespace) -> None:
    if (options.nodes is None) != (options.node_rank is None) or (options.node_rank or 0) >= (options.nodes or 1):
        raise UserError("For one node's share, give both --nodes N and a --node-rank from 0 to N - 1.")
    model = _open(_locate(options.source), options.model_family)
    architecture, out = model.architecture, Path(options.out).expanduser()
    if options.tp > architecture.max_tensor_ranks or options.pp > architecture.layers:
        raise UserError(
            f"This model splits up to --tp {architecture.max_tensor_ranks} and --pp {architecture.layers}. Use less."
        )
    layers = split_layers(architecture, options.pp, TYPICAL_EXAMPLE_TOKENS)
    stages = stages_of_node(options.pp, options.nodes or 1, options.node_rank or 0)
    with phases() as phase:
        convert(model, out, options.tp, layers, stages, phase("Converting"))
    share = f"stages {list(stages)} of " if len(stages) < options.pp else ""
    _say(f"Wrote {share}{_describe(model)} at TP {options.tp} x PP {options.pp}, layers {list(layers)}, to {out}")


def run_merge(options: argparse.Namespace) -> None:
    model = _open(_locate(options.shards), options.model_family)
    out, weights = Path(options.out).expanduser(), model.weights
    with phases() as phase:
        merge(model, out, options.dtype and dtype_named(options.dtype), phase("Merging"))
    _say(f"Wrote {_describe(model)} to {out}")
    embedding = f"{model.architecture.names.embedding}.weight"
    held, source = dtype_name(weights.dtype_of(embedding)), weights.tensors[embedding].dtype
    if held != source and not options.dtype:
        _say(f"Its weights are {source}, as the source model's were. --dtype {held} would keep the checkpoint's own.")


def run_verify(options: argparse.Namespace) -> None:
    folders = _locate([options.a, options.b])
    likely = next(filter(None, map(recorded_family, folders)), None)
    a, b = (_open([folder], options.model_family, likely) for folder in folders)
    with phases() as phase:
        comparison = compare(a, b, phase)
    _say(*_findings(comparison))
    if not comparison.within(options.tolerance):
        raise SystemExit("The models differ" + (f" by more than {options.tolerance:g}." if options.tolerance else "."))
    _say("The models are the same" + (f" within {options.tolerance:g}." if options.tolerance else "."))


def _locate(names: Sequence[str]) -> list[Path]:
    return [locate_model(name, weights=True, called="The model") for name in names]


def _open(folders: Sequence[Path], model_family: str | None, likely_family: str | None = None) -> StoredModel:
    model = open_stored_model(folders, model_family, likely_family)
    _say(*warnings_about(model.weights, folders[0]))
    return model


def _findings(comparison: Comparison) -> list[str]:
    unequal = sorted((item for item in comparison.tensors.items() if item[1]), key=lambda item: -item[1])
    logits = "not comparable" if comparison.logits is None else f"largest difference {comparison.logits:.3g}"
    return [
        *_some([f"Mismatch in {mismatch}" for mismatch in comparison.mismatches]),
        f"Tensors: {len(comparison.tensors) - len(unequal)} of {len(comparison.tensors)} are identical",
        *_some([f"  {name}: largest difference {gap:.3g}" for name, gap in unequal]),
        f"Logits: {logits}",
    ]


def _some(lines: Sequence[str]) -> list[str]:
    more = len(lines) - LISTED_DIFFERENCES
    return [*lines[:LISTED_DIFFERENCES], *([f"  and {more} more"] if more > 0 else [])]


def _describe(model: StoredModel) -> str:
    return f"a {model.architecture.family} model of {parameter_count(model.architecture):,} parameters"


@contextmanager
def phases() -> Iterator[Callable[[str], Progress]]:
    """Gives a function that starts the progress of the next phase, by its title."""
    with ExitStack() as current:

        def start(title: str) -> Progress:
            current.close()
            show = current.enter_context(Display(visible=True).progress(title, 1))
            return lambda done, total: show(done / total, f"{done / 1e6:,.1f} of {total / 1e6:,.1f} MB", done == total)

        yield start
