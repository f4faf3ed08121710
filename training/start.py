"""Takes all ranks together from a job's settings to a loaded engine, or to the same error on each."""

import functools
import math
import uuid
from dataclasses import asdict, dataclass

import torch

from ..checkpoints_tools.shard_exchange import check_ranks_have_all, load_pieces
from ..checkpoints_tools.shard_reader import ShardReader
from ..checkpoints_tools.weights import Kind, SourceTensor, Weights
from ..corpus.examples import Examples
from ..corpus.order import BatchOrder
from ..corpus.sources import Source
from ..errors import UserError
from ..models.random_weights import random_piece
from ..parallel.control import Control
from ..parallel.mesh import Mesh
from ..parallel.optimizer import AdamSettings
from ..planner.defaults import make_plan
from ..planner.plan import Cluster, Plan, Wishes, Workload
from .announce import describe_job, describe_plan
from .display import Display
from .engine import Engine
from .inputs import Model, open_examples, open_model, open_sources, open_weights, plain_tensors
from .learning_rate import learning_rates
from .output import Output, check_output_folder, open_output
from .resume import Resumed, check_same_examples, check_same_source, describe_resume, open_checkpoint
from .resume_choice import Checkpoint, Choice, choose_checkpoint, look_around
from .saved_state import History, Origin
from .settings import Settings
from .world import World

# Each node may keep its files in another place.
_MAY_DIFFER = {"model_name_or_path", "cache_dir", "dataset", "dataset_dir", "output_dir", "disable_tqdm"}


@dataclass(frozen=True)
class Run:
    model: Model
    examples: Examples
    order: BatchOrder
    learning_rates: list[float]  # one a step
    plan: Plan
    engine: Engine
    output: Output
    source_tensors: dict[str, SourceTensor]  # as merging a checkpoint will restore them
    earlier_saves: list[Checkpoint]  # in output_dir
    origin: Origin
    history: History  # of the steps before this start


def check_on_one_node(settings: Settings, ranks: int) -> None:
    """What is quick to check before any rank starts."""
    resumed = choose_checkpoint(settings, [look_around(settings, 0)]).resumed
    silent = Display(visible=False)
    model, _ = _check_job(settings, Cluster((0,) * ranks), 0, resumed, silent)
    if not resumed:
        open_weights(settings, model, silent)


def start(settings: Settings, world: World, display: Display) -> Run:
    control = world.control
    keys = settings.model_dump(mode="json", exclude=_MAY_DIFFER)
    keys["resume_from_checkpoint"] = "a path" if settings.resume_path else bool(settings.resume_from_checkpoint)
    _check_ranks_agree(world, {f"`{key}`": value for key, value in keys.items()})
    choice = _choose_checkpoint(settings, world)
    display.say(*choice.notices)
    with control.together():
        if settings.bf16 and world.device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
            raise UserError(f"The {torch.cuda.get_device_name()} has no bf16. Set `fp16: true` instead.")
        model, sources = _check_job(settings, world.cluster, control.rank, choice.resumed, display)
    _check_ranks_agree(world, {"The model's config": repr(model.architecture)})
    output = open_output(settings, control, {save.first.sha256 for save in [*choice.in_output, choice.resumed] if save})
    resumed = open_checkpoint(choice.resumed, model.architecture, world.node, control) if choice.resumed else None

    decided = None
    with control.together():
        if resumed and control.rank == 0:
            check_same_source(resumed, settings, model)
        weights = resumed.shards if resumed else open_weights(settings, model, display)
        # Whichever rank of a node comes first tokenises, so any rank may show this.
        examples = open_examples(settings, sources, model, Display(True, live=not settings.disable_tqdm))
        if resumed:
            check_same_examples(resumed, settings, examples)
        order = resumed.state.order if resumed else _batch_order(settings, len(examples), control.size)
        if control.rank == 0:
            by_epochs = math.ceil(settings.num_train_epochs * order.steps_per_epoch)
            rates = learning_rates(settings, settings.max_steps if settings.max_steps > 0 else by_epochs)
            decided = [asdict(_plan(settings, world.cluster, model, order.global_batch, examples.longest)), rates]
    data = f"{examples.account()} (SHA-256 {examples.store.digest})"
    fingerprint = weights.fingerprint() if weights else None
    _check_ranks_agree(world, {"The data": data, "The fingerprint of the weights": fingerprint})
    plan_values, rates = control.share(decided)
    plan = Plan.from_json(plan_values)
    display.say(*describe_job(settings, model.architecture, examples, order, len(rates), bool(resumed)))
    display.say(*(describe_resume(resumed, settings, len(rates)) if resumed else ()))
    display.say(*describe_plan(world, model.architecture, examples, order, plan, settings.dtype))

    adam = AdamSettings(settings.adam_beta1, settings.adam_beta2, settings.adam_epsilon, settings.weight_decay)
    mesh = Mesh(plan.layout, world.device, world.timeout)
    engine = Engine(model.architecture, plan, mesh, settings.dtype, adam, examples.longest)
    _load(settings, engine, model, weights, resumed, control)
    tensors = plain_tensors(model, settings.dtype)
    if weights and not settings.train_from_scratch:
        tensors = {name: weights.tensors[name] for name in tensors}
    origin, history = Origin(run=control.share(uuid.uuid4().hex), attempt=choice.attempt, source=fingerprint), History()
    if resumed:
        origin, history = resumed.state.origin.model_copy(update={"attempt": choice.attempt}), resumed.state.history
    return Run(model, examples, order, rates, plan, engine, output, tensors, choice.in_output, origin, history)


def _choose_checkpoint(settings: Settings, world: World) -> Choice:
    with world.control.together():
        view = look_around(settings, world.node) if world.local_rank == 0 else None
    return choose_checkpoint(settings, [view for view in world.control.gather(view) if view])


def _check_job(
    settings: Settings, cluster: Cluster, rank: int, resumed: Checkpoint | None, display: Display
) -> tuple[Model, list[Source]]:
    """What is quick to check, and so comes before what is slow to prepare."""
    model, sources = open_model(settings, resumed, cluster.node_of_rank[rank], display), open_sources(settings)
    _plan(settings, cluster, model, settings.global_batch(len(cluster.node_of_rank)), settings.cutoff_len)
    if rank == 0:
        check_output_folder(settings, model)
    return model, sources


def _load(
    settings: Settings, engine: Engine, model: Model, weights: Weights | None, resumed: Resumed | None, control: Control
) -> None:
    if isinstance(weights, ShardReader):
        kinds: list[Kind] = weights.manifest.kinds if resumed else ["weights"]
        check_ranks_have_all(weights, kinds, control, resumed.name if resumed else settings.model_name_or_path)
        load_pieces(weights, engine.state(kinds), control)
    else:
        with control.together():
            random = functools.partial(random_piece, model.architecture, settings.seed)
            engine.optimizer.load(weights.read if weights else random)
    engine.optimizer.publish_masters()
    if resumed:
        engine.optimizer.updates = resumed.state.updates
        if resumed.state.loss_scale.dynamic == engine.loss_scale.dynamic:
            engine.loss_scale = resumed.state.loss_scale


def _plan(settings: Settings, cluster: Cluster, model: Model, global_batch: int, longest_example: int) -> Plan:
    workload = Workload(global_batch, longest_example, settings.dtype.itemsize)
    wishes = Wishes(
        tp=settings.tensor_model_parallel_size,
        pp=settings.stages,
        layers_per_stage=settings.layers_per_stage,
        micro_batch_tokens=settings.micro_batch_tokens,
        recompute_layers=0 if settings.disable_gradient_checkpointing else settings.recompute_layers,
        pipeline_warmup=settings.pipeline_warmup,
    )
    return make_plan(model.architecture, cluster, workload, wishes)


def _batch_order(settings: Settings, examples: int, ranks: int) -> BatchOrder:
    """With `global_batch_size`, the order does not depend on the number of ranks. Without, it is LLaMA-Factory's."""
    one_round = settings.per_device_train_batch_size * ranks
    if settings.dataloader_drop_last:
        multiple = settings.global_batch_size or one_round
    else:
        multiple = one_round if settings.global_batch_size is None and ranks > 1 else 1
    order = BatchOrder(
        examples,
        settings.global_batch(ranks),
        settings.order_seed,
        not settings.disable_shuffling,
        multiple,
        settings.dataloader_drop_last,
    )
    if not order.steps_per_epoch:
        raise UserError(
            f"`dataloader_drop_last` drops all {examples} examples, as a batch has {multiple}. Turn it off."
        )
    return order


def _check_ranks_agree(world: World, items: dict[str, object]) -> None:
    """Ranks work out the shapes of each other's messages, so a difference would corrupt them in silence."""
    everyone = world.control.gather(items)
    for rank, theirs in enumerate(everyone):
        for item, value in theirs.items():
            if value != everyone[0][item]:
                raise UserError(
                    f"{item} on node {world.cluster.node_of_rank[rank]} (rank {rank}) differs from rank 0's: "
                    f"{value} against {everyone[0][item]}. Give every node the same job, data and model files."
                )
