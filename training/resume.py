"""Opens the chosen checkpoint on every rank, and refuses a job that would not continue its run."""

from dataclasses import dataclass
from pathlib import Path

from ..checkpoints_tools.manifest import Manifest
from ..checkpoints_tools.shard_reader import ShardReader
from ..checkpoints_tools.stored_model import open_architecture
from ..corpus.examples import Examples
from ..corpus.settings import CorpusSettings
from ..errors import UserError
from ..models.architecture import Architecture, differences
from ..models.shards import trained_shapes
from ..parallel.control import Control
from .checkpoint_folders import read_checkpoint
from .display import Display
from .inputs import Model, open_base
from .resume_choice import Checkpoint
from .saved_state import NEXT_EXAMPLES, DataIdentity, SavedState
from .settings import Settings

_NEW_RUN = "To train it anew, give it as model_name_or_path or adapter_name_or_path, with another output_dir."
_UNREMARKABLE_KEYS = ("resume_from_checkpoint", "overwrite_output_dir", "output_dir")


@dataclass(frozen=True)
class Resumed:
    name: str
    folders: list[Path]  # on this node
    shards: ShardReader
    state: SavedState


def open_checkpoint(checkpoint: Checkpoint, architecture: Architecture, node: int, control: Control) -> Resumed:
    """A node may have none of it, not even the manifest."""
    name = checkpoint.first.path
    folders = checkpoint.folders_on(node)
    source, values = control.gather(bool(folders)).index(True), None
    with control.together():
        if control.rank == source:
            values = read_checkpoint(folders[0], outline=False)[0].to_json()
            if changes := differences(architecture, open_architecture(folders[0], checkpoint.first.family)):
                raise UserError(
                    f"model_name_or_path is not the model of {name}: they have {changes[0]}. Give the model that the "
                    f"run started from. {_NEW_RUN}"
                )
    manifest = Manifest.model_validate(control.share(values, source))
    return Resumed(name, folders, ShardReader(manifest, folders), SavedState.model_validate(manifest.training))


def check_same_method(resumed: Resumed, model: Model) -> None:
    manifest, lora = resumed.shards.manifest, model.method.tuning.lora
    then = {name: manifest.tensors[name].shape for name in manifest.tensors_with("adam-mean")}
    if then != trained_shapes(model.architecture, model.method.tuning) or resumed.state.lora_scale != (
        lora and lora.scale
    ):
        raise UserError(
            f"The job trains other tensors than the run of {resumed.name} did, or at another LoRA scale. Set "
            "finetuning_type and its keys back, or choose another output_dir for a new run."
        )


def check_same_source(resumed: Resumed, settings: Settings, model: Model) -> None:
    """A job that resumes without asking may mean another model, such as the chat version of the same shape.

    Only LoRA needs the weights of the source to resume. Otherwise they are compared if at hand, or under a new name.
    """
    renamed = settings.model_name_or_path != resumed.state.job.get("model_name_or_path")
    named_folder = Path(settings.model_name_or_path).expanduser() == model.folder
    at_hand = named_folder or settings.train_from_scratch or model.method.tuning.lora
    if settings.resume_from_checkpoint or not (renamed or at_hand):
        return
    try:
        base = open_base(settings, model, Display(visible=False))
    except UserError:
        return
    if base.fingerprint(model.method.continued) != resumed.state.origin.source:
        names = ["random ones" if base.weights is None else base.name, *settings.adapter_name_or_path]
        raise UserError(
            f"The job starts from other weights ({' + '.join(names)}) "
            f"than the run of {resumed.name} did. For a new run, choose another output_dir. To continue that one all "
            "the same, set `resume_from_checkpoint: true`."
        )


def check_same_examples(resumed: Resumed, settings: Settings, examples: Examples) -> None:
    """The checkpoint's step is a place in one order of one set of examples."""
    then, now, order = resumed.state.data, DataIdentity.of(examples), resumed.state.order
    if now != then:
        keys = _changed_keys(resumed, settings)
        causes = [change for key, change in keys.items() if key in CorpusSettings.model_fields] or [
            "its files or the tokenizer"
        ]
        raise UserError(
            f"The data of `dataset` {', '.join(settings.dataset)} is not what {resumed.name} was trained on: "
            f"{_sizes(now)} against {_sizes(then)}, with a change in {', '.join(causes)}. Restore it. {_NEW_RUN}"
        )
    for key, value, saved in (
        ("global_batch_size", settings.global_batch_size or order.global_batch, order.global_batch),
        ("seed" if settings.data_seed is None else "data_seed", settings.order_seed, order.seed),
        ("disable_shuffling", settings.disable_shuffling, not order.shuffle),
        ("dataloader_drop_last", settings.dataloader_drop_last, order.drop_last),
    ):
        if value != saved:
            raise UserError(
                f"`{key}` is {value}, but {resumed.name} was trained with {saved}, so examples would be repeated or "
                f"left out. Set it back. {_NEW_RUN}"
            )


def describe_resume(resumed: Resumed, settings: Settings, steps: int) -> list[str]:
    state = resumed.state
    if state.step > steps:
        raise UserError(
            f"{resumed.name} is at step {state.step}, past this job's {steps} steps. Raise max_steps or "
            "num_train_epochs, or set `overwrite_output_dir: true` to start at step 0."
        )
    lines = [f"Resuming from {resumed.name}, at step {state.step:,}, with its batch of {state.order.global_batch:,}"]
    if changes := [change for key, change in _changed_keys(resumed, settings).items() if key not in _UNREMARKABLE_KEYS]:
        lines.append(f"Changed since then: {', '.join(changes)}")
    if state.order.step_examples(state.step)[:NEXT_EXAMPLES] != state.next_examples:
        lines.append(
            "Warning: this torch shuffles differently, so this epoch will repeat some examples and skip others."
        )
    if state.step == steps:
        lines.append(
            "That is the last step, so nothing is trained. `overwrite_output_dir: true` would start at step 0."
        )
    return lines


def _changed_keys(resumed: Resumed, settings: Settings) -> dict[str, str]:
    then, now = resumed.state.job, settings.model_dump(mode="json")
    return {key: f"`{key}` ({then[key]} to {now[key]})" for key in now if then.get(key, now[key]) != now[key]}


def _sizes(data: DataIdentity) -> str:
    return f"{data.examples:,} examples from {data.rows:,} rows of {data.tokens:,} tokens ({data.tokens_sha256[:8]})"
