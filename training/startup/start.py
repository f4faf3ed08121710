"""Takes all ranks together from a job's settings to a loaded engine, or to the same error on each."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...checkpoints_tools.adapters.rounding import Rounding
from ...checkpoints_tools.weights import SourceTensor
from ...corpus.batches.order import BatchOrder
from ...corpus.prepare import Corpus, check_datasets
from ...errors import UserError
from ...parallel.mesh import Mesh
from ...planner.search.layouts import check_constraints
from ...planner.spec.plan import Plan
from ...runtime.display import Display
from ...runtime.host_cpus import ready_for_offload
from ...runtime.out_of_memory import SPREAD_THE_WEIGHTS, remedy_in_a_step
from ...runtime.restarts import LAUNCH_NOTE
from ...runtime.world import World, check_ranks_agree
from ..checkpoint.output import Output, check_output_folder, open_output, writing
from ..checkpoint.resume import (
    check_same_examples,
    check_same_frozen_weights,
    check_same_method,
    check_same_quantisation,
    check_same_source,
    describe_resume,
    merge_rounding,
    open_checkpoint,
    resumed_history,
)
from ..checkpoint.resume_choice import Checkpoint, Choice, choose_checkpoint, look_around
from ..checkpoint.saved_state import History, Origin
from ..config.learning_rate import learning_rates, warn_of_rates
from ..config.settings import Settings
from ..engine.engine import Engine
from ..engine.pixel_feed import PixelFeed, share_of_cores
from ..inputs.job_plan import batch_order, job_constraints, job_workload
from ..inputs.model import (
    Model,
    follow_adapters,
    open_base,
    open_corpus,
    open_model,
    open_reference_model,
    saved_tensors,
)
from ..inputs.provenance import check_adapters, provenance_of, sample_of
from ..inputs.same_weights import check_same_weight_files
from ..inputs.stop_token import warn_of_stop_token
from ..objectives.reference import Reference
from ..objectives.registry import objective_of
from .announce import describe_devices, describe_job
from .early_checks import check_libraries
from .first_weights import load_first_weights
from .plan_choice import check_weights_fit, choose_plan
from .trial import is_worth_a_trial, try_heaviest_micro_batches

# Each node may keep its files in another place.
_MAY_DIFFER = {
    *("model_name_or_path", "adapter_name_or_path", "ref_model", "ref_model_adapters", "cache_dir", "deepspeed"),
    *("dataset", "eval_dataset", "dataset_dir", "tokenized_path", "media_dir", "dataloader_num_workers"),
    *("output_dir", "logging_dir", "run_name", "report_to", "plot_loss", "disable_tqdm"),
}


@dataclass(frozen=True)
class Run:
    settings: Settings  # with what the job takes from its adapters
    model: Model
    corpus: Corpus
    order: BatchOrder
    learning_rates: list[float]  # one a step
    plan: Plan
    engine: Engine
    reference: Reference
    output: Output
    saved_tensors: dict[str, SourceTensor]  # of a checkpoint, as merging it will restore them
    earlier_saves: list[Checkpoint]  # in output_dir
    origin: Origin
    history: History  # of the steps before this start
    frozen_source: str | None  # the fingerprint of the weights under a LoRA adapter
    merge_rounding: Rounding


def check_on_one_node(settings: Settings, ranks: int) -> None:
    """What is quick to check before any rank starts."""
    resumed = choose_checkpoint(settings, [look_around(settings, 0)]).resumed
    silent = Display(visible=False)
    model = _check_job(settings, (0,) * ranks, 0, resumed, silent)
    if not resumed:
        open_base(settings, model, silent)


def start(settings: Settings, world: World, display: Display) -> Run:
    control = world.control
    keys = settings.model_dump(mode="json", exclude=_MAY_DIFFER)
    keys["resume_from_checkpoint"] = "a path" if settings.resume_path else bool(settings.resume_from_checkpoint)
    keys["ref_model"] = bool(settings.ref_model)
    check_ranks_agree(world, {f"`{key}`": value for key, value in keys.items()})
    choice = _choose_checkpoint(settings, world)
    display.say(*choice.notices)
    with control.together():
        if settings.bf16 and world.device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
            raise UserError(f"The {torch.cuda.get_device_name()} has no bf16. Set `fp16: true` instead.")
        model = _check_job(settings, world.cluster.node_of_rank, control.rank, choice.resumed, display)
        if control.rank == 0:
            assumed = job_workload(settings, model, settings.global_batch(control.size), None)
            check_weights_fit(assumed, world.cluster, job_constraints(settings))
    check_ranks_agree(world, {"The model's config": repr(model.architecture)})
    name = control.share(uuid.uuid4().hex)  # of this start
    counted = {save.first.sha256 for save in [*choice.in_output, choice.resumed] if save}
    output = open_output(settings, control, counted, choice.earlier_results(name, settings.overwrite_output_dir))
    with control.together(), writing(f"to output_dir {output.path}"):
        if output.kept and choice.launch.launchers:
            output.kept.note(LAUNCH_NOTE, choice.launch.model_dump())
    with output.earlier.noted_in(output.kept):
        return _prepare(settings, world, display, choice, model, output, name)


def _prepare(
    settings: Settings, world: World, display: Display, choice: Choice, model: Model, output: Output, name: str
) -> Run:
    """The data, the plan and the weights. `name` is that of this start."""
    control, begin, architecture, method = world.control, world.supervision.begin, model.architecture, model.method
    resumed = open_checkpoint(choice.resumed, architecture, world.node, control) if choice.resumed else None

    rates = []
    with control.together():
        settings, model, notices = follow_adapters(settings, model, resumed.state.job if resumed else None)
        display.say(*notices)
        if resumed:
            check_same_method(resumed, model, settings.optimizer)
            check_same_quantisation(resumed, settings)
        # LoRA's checkpoints hold only the adapter.
        base = open_base(settings, model, display) if method.tuning.lora or not resumed else None
        if resumed and base:
            check_same_frozen_weights(resumed, base)
        if resumed and control.rank == 0:
            check_same_source(resumed, settings, model, base)
        if not resumed:
            open_reference_model(settings, model)  # a wrong one is found before the data is prepared
        begin("while preparing the data")
        # Whichever rank of a node comes first tokenises, so any rank may show this.
        corpus = open_corpus(settings, model, Display(True, live=not settings.disable_tqdm), bool(resumed))
        model = model.with_files(corpus.tokenizer_changes)
        if resumed:
            check_same_examples(resumed, settings, corpus.train)
        order = resumed.state.order if resumed else batch_order(settings, len(corpus.train), control.size)
        if control.rank == 0:
            rates = learning_rates(settings, settings.total_steps(order.steps_per_epoch))
        warnings = warn_of_stop_token(corpus.stop_token, base, architecture, method.tuning) if base else []
    begin("while comparing the nodes")
    fingerprint = base.fingerprint(method.continued) if base else None
    sets = {"The data": corpus.train, "The validation data": corpus.validation}
    data = {name: items and f"{items.account()} (SHA-256 {items.digest})" for name, items in sets.items()}
    weights = {"The fingerprint of the weights": fingerprint, "The manifest of the shards": base and base.conversion}
    check_ranks_agree(world, {**data, **weights})
    check_same_weight_files(world, base, display)
    if base and method.tuning.lora:
        sample, unchecked = sample_of(base, architecture, control), [] if resumed else method.adapters
        warnings += check_adapters(sample, unchecked, "adapter_name_or_path", settings.allow_other_base, control)
        model = replace(model, provenance=provenance_of(settings, model, sample))
    rates = control.share(rates)
    warnings += warn_of_rates(settings, rates)
    display.say(*describe_job(settings, model, corpus, order, len(rates), control.size, bool(resumed)), *warnings)
    display.say(*(describe_resume(resumed, settings, len(rates)) if resumed else ()))
    begin("while measuring the links and planning", may_stall=True)
    workload = job_workload(settings, model, order.global_batch, corpus.train)
    plan, lines = choose_plan(settings, world, workload, resumed)
    display.say(*describe_devices(settings, world, plan), *lines)

    mesh = Mesh(plan.layout, world.device, world.timeout, world.cluster.node_of_rank)
    world.supervision.take_stage(mesh.coordinate.stage)
    begin("while making room for the weights")
    optimizer, warnings = (
        ready_for_offload(world, settings.optimizer) if plan.offload_optimizer else (settings.optimizer, [])
    )
    display.say(*warnings)
    compress = settings.pipeline_compression == "int8"
    pixels = None
    if model.vision_processor:
        decoders = settings.dataloader_num_workers or share_of_cores(world.local_size)
        pixels = PixelFeed(model.vision_processor.vision, world.device, model.vision_processor, decoders)
    engine = Engine(
        architecture, method.tuning, plan, mesh, settings.dtype, optimizer, corpus.train.longest, compress, pixels
    )
    steps = range(resumed.state.step if resumed else 0, len(rates))
    world.supervision.memory_remedy = in_a_step = remedy_in_a_step(plan, mesh.coordinate.stage, corpus.train.longest)
    if steps and is_worth_a_trial(workload, world.cluster, plan):
        begin("while trying the heaviest micro-batches", may_stall=True)
        display.say(
            try_heaviest_micro_batches(objective_of(settings, architecture), engine, plan, corpus, order, steps)
        )
    begin("while loading the weights")
    world.supervision.memory_remedy = SPREAD_THE_WEIGHTS
    reference = load_first_weights(settings, world, engine, model, base, resumed, corpus, order, steps, display)
    world.supervision.memory_remedy = in_a_step
    tensors = saved_tensors(settings, model, resumed.shards if resumed else base.weights if base else None)
    origin, history = choice.origin(name, fingerprint), History()
    if resumed:
        history, lines = resumed_history(resumed, settings, corpus.validation, control)
        display.say(*lines)
        if not steps:  # the model is then the checkpoint's own
            origin = resumed.state.origin
    frozen = base.fingerprint() if base and method.tuning.lora else None
    saves, rounding = choice.in_output, merge_rounding(resumed)
    return Run(
        settings,
        model,
        corpus,
        order,
        rates,
        plan,
        engine,
        reference,
        output,
        tensors,
        saves,
        origin,
        history,
        frozen,
        rounding,
    )


def _choose_checkpoint(settings: Settings, world: World) -> Choice:
    with world.control.together():
        view = look_around(settings, world.node) if world.local_rank == 0 else None
    return choose_checkpoint(settings, [view for view in world.control.gather(view) if view])


def _check_job(
    settings: Settings, node_of_rank: Sequence[int], rank: int, resumed: Checkpoint | None, display: Display
) -> Model:
    """What is quick to check, and so comes before what is slow to prepare."""
    check_libraries(settings, has_gpu=torch.cuda.device_count() > 0)
    model = open_model(settings, resumed, node_of_rank[rank], display)
    check_datasets(settings, model.vision_processor)
    check_constraints(model.architecture, len(node_of_rank), job_constraints(settings))
    if rank == 0:
        check_output_folder(settings, model)
    return model
