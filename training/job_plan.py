"""What a job's keys mean for the order of its examples, and for the planner."""

import numpy as np

from ..corpus.order import BatchOrder
from ..corpus.prepare import Corpus
from ..errors import UserError
from ..planner.defaults import make_plan
from ..planner.plan import Cluster, Plan, Wishes, Workload
from .inputs import Model
from .settings import Settings

SAMPLED_ITEMS = 256


def plan_job(settings: Settings, cluster: Cluster, model: Model, global_batch: int, corpus: Corpus | None) -> Plan:
    """Before the data is read, `cutoff_len` stands in for it."""
    longest, mean = settings.cutoff_len, None
    if corpus:
        items = corpus.train
        sample = np.linspace(0, len(items) - 1, SAMPLED_ITEMS, dtype=int).tolist()
        longest, mean = items.longest, sum(len(ids) for index in sample for ids, _ in items[index]) // SAMPLED_ITEMS
    workload = Workload(
        global_batch, longest * settings.examples_together, settings.dtype.itemsize, model.method.tuning, mean
    )
    wishes = Wishes(
        tp=settings.tensor_model_parallel_size,
        pp=settings.stages,
        layers_per_stage=settings.layers_per_stage,
        micro_batch_tokens=settings.micro_batch_tokens,
        recompute_layers=0 if settings.disable_gradient_checkpointing else settings.recompute_layers,
        pipeline_warmup=settings.pipeline_warmup,
    )
    return make_plan(model.architecture, cluster, workload, wishes)


def batch_order(settings: Settings, examples: int, ranks: int) -> BatchOrder:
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
