"""What `train` would refuse in a job's keys, as far as one machine can tell without the weights. Nothing is kept."""

from ...errors import UserError
from ...parallel.tensor.quantised import check_bitsandbytes
from ...planner.search.layouts import check_constraints
from ..checkpoint.folders import inspect_checkpoint, survey
from ..checkpoint.output import check_output_folder
from ..config.learning_rate import learning_rates, warn_of_rates
from ..config.settings import Settings
from ..inputs.job_plan import batch_order, job_constraints
from ..inputs.model import Model, locate_reference_model


def check_libraries(settings: Settings, has_gpu: bool) -> None:
    settings.optimizer.check(on_gpu=has_gpu and not settings.use_cpu)
    if settings.quantization_bit:
        check_bitsandbytes()


def check_keys(settings: Settings, model: Model) -> None:
    check_libraries(settings, has_gpu=True)  # training may run on another machine
    check_constraints(model.architecture, _fewest_ranks(settings), job_constraints(settings))
    if settings.ref_model:
        locate_reference_model(settings.ref_model, settings, model, weights=False)
    _check_resumed(settings)
    output = settings.output_path
    if output.exists() or any(parent.is_file() for parent in output.parents):  # or the check would make the folder
        check_output_folder(settings, model)


def check_steps(settings: Settings, examples: int) -> list[str]:
    """More ranks make a batch no smaller, and so a run no longer. Gives warnings."""
    order = batch_order(settings, examples, _fewest_ranks(settings))
    return warn_of_rates(settings, learning_rates(settings, settings.total_steps(order.steps_per_epoch)))


def _fewest_ranks(settings: Settings) -> int:
    return (settings.tensor_model_parallel_size or 1) * (settings.stages or 1)


def _check_resumed(settings: Settings) -> None:
    """Whether it is whole depends on the other nodes."""
    if named := settings.resume_path:
        if not named.exists():
            raise UserError(f"resume_from_checkpoint {named} is not a folder on this node. Check the path.")
        if problem := inspect_checkpoint(named, 0).problem:
            raise UserError(problem)
    elif settings.resume_from_checkpoint and not survey(settings.output_path, 0):
        raise UserError(f"resume_from_checkpoint is true, but {settings.output_dir} has no checkpoint. Remove it.")
