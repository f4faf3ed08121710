"""What `train` would refuse in a job's keys, as far as one machine can tell without the weights. Nothing is kept."""

import math
from dataclasses import replace

from ..checkpoints_tools.hf_folder import locate_model
from ..checkpoints_tools.stored_model import open_architecture
from ..errors import UserError
from ..models.architecture import differences
from ..parallel.adamw import check_apex
from ..parallel.quantised import check_bitsandbytes
from ..planner.layout import check_wishes
from .checkpoint_folders import sight, survey
from .inputs import Model
from .job_plan import batch_order, job_wishes
from .learning_rate import learning_rates
from .output import check_output_folder
from .settings import Settings


def check_keys(settings: Settings, model: Model) -> None:
    if settings.adam.apex:
        check_apex(on_gpu=not settings.use_cpu)
    if settings.quantization_bit:
        check_bitsandbytes()
    check_wishes(model.architecture, _fewest_ranks(settings), job_wishes(settings))
    _check_reference_model(settings, model)
    _check_resumed(settings)
    output = settings.output_path
    if output.exists() or any(parent.is_file() for parent in output.parents):  # or the check would make the folder
        check_output_folder(settings, model)


def check_steps(settings: Settings, examples: int) -> None:
    """More ranks make a batch no smaller, and so a run no longer."""
    order = batch_order(settings, examples, _fewest_ranks(settings))
    by_epochs = math.ceil(settings.num_train_epochs * order.steps_per_epoch)
    learning_rates(settings, settings.max_steps if settings.max_steps > 0 else by_epochs)


def _fewest_ranks(settings: Settings) -> int:
    return (settings.tensor_model_parallel_size or 1) * (settings.stages or 1)


def _check_reference_model(settings: Settings, model: Model) -> None:
    if settings.ref_model:
        folder = locate_model(settings.ref_model, weights=False, cache_dir=settings.cache_dir, called="ref_model")
        own = model.architecture
        reference = replace(open_architecture(folder, None, own.family), padding_id=own.padding_id)
        if changes := differences(own, reference):
            raise UserError(f"ref_model must have the model's shape, but they have {changes[0]}. Choose another.")


def _check_resumed(settings: Settings) -> None:
    """Whether it is whole depends on the other nodes."""
    if named := settings.resume_path:
        if not named.exists():
            raise UserError(f"resume_from_checkpoint {named} is not a folder on this node. Check the path.")
        if problem := sight(named, 0).problem:
            raise UserError(problem)
    elif settings.resume_from_checkpoint and not survey(settings.output_path, 0):
        raise UserError(f"resume_from_checkpoint is true, but {settings.output_dir} has no checkpoint. Remove it.")
