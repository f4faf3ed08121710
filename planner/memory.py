"""Estimates of a rank's GPU memory."""

from collections.abc import Sequence

from ..errors import UserError
from ..models.architecture import Architecture
from ..models.costs import saved_values_per_token
from ..models.shards import shard_model
from ..parallel.mesh import Layout
from ..parallel.schedule import micro_batches_in_flight
from ..parallel.shards import Parameter
from .plan import Cluster, Plan, Workload


def state_bytes(architecture: Architecture, layout: Layout, layers_per_stage: Sequence[int], workload: Workload) -> int:
    """Weights, gradients, masters and Adam's moments on the fullest rank. This much is needed whatever the batch."""
    sharded = 8 if workload.value_bytes == 4 else 12  # fp32 weights are their own masters

    def on_rank(parameters: Sequence[Parameter]) -> int:
        weights = sum(parameter.size for parameter in parameters)
        trained = sum(parameter.size for parameter in parameters if parameter.trains)
        return weights * workload.value_bytes + trained * 4 + trained * sharded // layout.dp

    shards = shard_model(architecture, layers_per_stage, layout.tp, workload.tuning).values()
    return max(on_rank(shard.parameters()) for shard in shards)


def activation_bytes(architecture: Architecture, plan: Plan, workload: Workload) -> int:
    """On the first stage, which holds the most micro-batches, if nothing is recomputed."""
    tokens = max(plan.micro_batch_tokens, workload.longest_example)
    held = tokens * micro_batches_in_flight(0, plan.layout.pp, plan.pipeline_warmup)
    per_token = max(plan.layers_per_stage) * saved_values_per_token(architecture) * workload.value_bytes
    return held * per_token // plan.layout.tp


def check_state_fits(needed: int, layout: Layout, cluster: Cluster) -> None:
    if cluster.gpu_bytes is not None and needed > cluster.gpu_bytes:
        raise UserError(
            f"At {layout}, weights, gradients and optimizer state need {needed / 2**30:.1f} GiB a GPU before any "
            f"activations, and a GPU here has {cluster.gpu_bytes / 2**30:.1f} GiB. Use more or larger GPUs: this part "
            "shrinks in proportion to tensor_model_parallel_size x pipeline_model_parallel_size."
        )
