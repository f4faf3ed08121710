"""What each stage costs, and the split of layers that makes the dearest stage cheapest."""

from collections.abc import Sequence

from ..errors import UserError
from ..models.architecture import Architecture
from ..models.costs import head_flops, layer_flops
from ..parallel.channels import RECEIVES_AHEAD
from ..parallel.simulator import StageTimes, simulate
from .plan import Plan


def split_layers(architecture: Architecture, stages: int, length: int) -> tuple[int, ...]:
    """The head counts, so the last stage gets fewer layers, or none. Of equals, the later stage gets the layer."""
    layer, head = layer_flops(architecture, length), head_flops(architecture, length)
    counts = [1] * (stages - 1) + [0]
    for _ in range(architecture.layers - sum(counts)):
        cheapest = min(reversed(range(stages)), key=lambda stage: counts[stage] * layer + (stage == stages - 1) * head)
        counts[cheapest] += 1
    return tuple(counts)


def stages_of_node(stages: int, nodes: int, node: int) -> range:
    """Those that have ranks on the node, as `choose_layout` places them on nodes of one size."""
    return range(node * stages // nodes, -(-(node + 1) * stages // nodes))


def check_split(architecture: Architecture, stages: int, counts: Sequence[int]) -> None:
    if len(counts) != stages or sum(counts) != architecture.layers or not all(counts[:-1]):
        raise UserError(
            f"layers_per_stage is {list(counts)}. Give {stages} numbers, one a stage, that add up to the model's "
            f"{architecture.layers} layers. Only the last may be 0."
        )


def predicted_busy_share(architecture: Architecture, plan: Plan, length: int, micro_batches: int) -> float:
    """The share of a step in which the average stage computes, if time follows FLOPs and transfers take none."""
    one_pass = layer_flops(architecture, length) / 3
    times = []
    for stage, layers in enumerate(plan.layers_per_stage):
        head = head_flops(architecture, length) if stage == plan.layout.pp - 1 else 0  # all of it runs in the forward
        recomputed = min(layers, plan.recompute_layers)
        times.append(StageTimes(layers * one_pass + head, (layers + recomputed) * one_pass, layers * one_pass))
    return simulate(plan.schedule(micro_batches), times, [0.0] * (plan.layout.pp - 1), RECEIVES_AHEAD).busy_share
