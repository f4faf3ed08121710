"""Takes all ranks together from a job's settings to a loaded engine, or to the same error on each."""

import math
from dataclasses import asdict, dataclass

import torch

from ..corpus.examples import Examples
from ..corpus.order import BatchOrder
from ..corpus.sources import Source
from ..errors import UserError
from ..parallel.mesh import Mesh
from ..parallel.optimizer import AdamSettings
from ..planner.defaults import make_plan
from ..planner.plan import Cluster, Plan, Wishes, Workload
from .announce import describe_job, describe_plan
from .display import Display
from .engine import Engine
from .inputs import Model, check_output_folder, open_examples, open_model, open_sources, open_weights
from .learning_rate import learning_rates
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


def check_job(settings: Settings, cluster: Cluster, writes_output: bool) -> tuple[Model, list[Source]]:
    """What is quick to check, and so comes before what is slow to prepare."""
    model, sources = open_model(settings), open_sources(settings)
    _plan(settings, cluster, model, settings.cutoff_len)
    if writes_output:
        check_output_folder(settings, model)
    return model, sources


def start(settings: Settings, world: World, display: Display) -> Run:
    control, leading = world.control, world.control.rank == 0
    with control.together():
        if settings.bf16 and world.device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
            raise UserError(f"The {torch.cuda.get_device_name()} has no bf16. Set `fp16: true` instead.")
        model, sources = check_job(settings, world.cluster, writes_output=leading)
    keys = {f"`{key}`": value for key, value in settings.model_dump(mode="json", exclude=_MAY_DIFFER).items()}
    _check_ranks_agree(world, {**keys, "The model's config": repr(model.architecture)})

    decided = None
    with control.together():
        read_piece, fingerprint = open_weights(settings, model, display)
        # Whichever rank of a node comes first tokenises, so any rank may show this.
        examples = open_examples(settings, sources, model, Display(True, live=not settings.disable_tqdm))
        order = _batch_order(settings, len(examples), control.size)
        if leading:
            by_epochs = math.ceil(settings.num_train_epochs * order.steps_per_epoch)
            rates = learning_rates(settings, settings.max_steps if settings.max_steps > 0 else by_epochs)
            decided = [asdict(_plan(settings, world.cluster, model, examples.longest)), rates]
    data = f"{examples.account()} (SHA-256 {examples.store.digest})"
    _check_ranks_agree(world, {"The data": data, "The fingerprint of the weights": fingerprint})
    plan_values, rates = control.share(decided)
    plan = Plan.from_json(plan_values)
    display.say(*describe_job(settings, model.architecture, examples, order, len(rates)))
    display.say(*describe_plan(world, model.architecture, examples, order, plan, settings.dtype))

    adam = AdamSettings(settings.adam_beta1, settings.adam_beta2, settings.adam_epsilon, settings.weight_decay)
    mesh = Mesh(plan.layout, world.device, world.timeout)
    engine = Engine(model.architecture, plan, mesh, settings.dtype, adam, examples.longest)
    with control.together():
        engine.optimizer.load(read_piece)
    engine.optimizer.share_weights()
    return Run(model, examples, order, rates, plan, engine)


def _plan(settings: Settings, cluster: Cluster, model: Model, longest_example: int) -> Plan:
    workload = Workload(settings.global_batch(len(cluster.node_of_rank)), longest_example, settings.dtype.itemsize)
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
    seed = settings.seed if settings.data_seed is None else settings.data_seed
    order = BatchOrder(
        examples,
        settings.global_batch(ranks),
        seed,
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
