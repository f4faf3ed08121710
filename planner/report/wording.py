"""A plan and its predictions in words."""

from collections.abc import Sequence

from .. import units
from ..cost.estimate import Estimate
from ..cost.routes import routes_of
from ..spec.choices import CHOICES
from ..spec.cluster import Cluster
from ..spec.plan import Plan


def describe_plan(plan: Plan) -> str:
    layout, nodes = plan.layout, len(set(plan.node_of_rank))
    crossing = routes_of(layout, plan.node_of_rank).crossing
    where = f"{nodes} nodes, with {' and '.join(crossing)} between them" if crossing else "1 node"
    chosen = (name for name, value in plan.choices.items() if value != CHOICES[name].default)
    words = {name: CHOICES[name].metadata["in_words"].format(getattr(plan, name)) for name in chosen}
    if layout.tp == 1:
        words.pop("tp_comm_overlap", None)
    parts = [f"layers_per_stage {list(plan.layers_per_stage)}", words.pop("micro_batch_tokens")]
    parts.append(f"recompute_layers {one_or_each(plan.recompute_by_stage)}")
    if any(plan.cheap_recompute_by_stage):
        parts.append(f"layers that recompute only norms and gates {one_or_each(plan.cheap_recompute_by_stage)}")
    parts.append(words.pop("mlp_chunk_tokens", ""))
    if any(plan.offload_by_stage):
        parts.append(f"offload_layers {one_or_each(plan.offload_by_stage)}")
    parts += [*words.values(), "logits in large chunks" * plan.large_head_chunks]
    if layout.pp > 1:
        parts.append(f"pipeline_warmup {one_or_each(plan.warmup_by_link)}")
    if any(plan.lag_by_stage):
        parts.append(f"weight gradients deferred by {list(plan.lag_by_stage)}")
    return f"Plan: {layout} on {where}; {', '.join(filter(None, parts))}"


def describe_prediction(estimate: Estimate) -> str:
    step, layout = estimate.candidate.typical, estimate.plan.layout
    count, cut = len(step.loads), f" in {step.passes} segments" * (step.passes > len(step.loads))
    sent = f", {units.size(estimate.sent_bytes)} from the busiest node" if estimate.nodes > 1 else ""
    sharing = " and ".join(f"{name}'s" for name, size in (("TP", layout.tp), ("CP", layout.cp)) if size > 1)
    busy = f"compute and {sharing} transfers" if sharing else "compute"
    host = units.gibibytes(max(node.needed for node in estimate.host_bytes_by_node.values()))
    return (
        f"Predicted: {units.seconds(estimate.step_seconds)} a step of {count} micro-batch{'es' * (count > 1)}{cut}, "
        f"{estimate.compute_seconds / estimate.step_seconds:.0%} of it {busy}{sent}, and at most "
        f"{units.gibibytes(max(estimate.peak_bytes))} a rank"
        f"{f' and {host} of host memory a node' * estimate.plan.offloads}."
    )


def describe_measured(cluster: Cluster) -> str:
    low, high = (extreme(device.flops for device in cluster.devices) / 1e12 for extreme in (min, max))
    parts = [f"{low:.3g}{f' to {high:.3g}' * (high > low)} TFLOP/s a rank"]
    if max(cluster.node_sizes.values()) > 1:
        parts.append(f"{units.rate(cluster.inside.collectives.rate)} inside a node")
    if len(cluster.node_sizes) > 1:
        between = cluster.between
        faster = between.collectives.rate > 1.5 * between.stages.rate
        parts.append(f"{units.rate(between.stages.rate)} between nodes")
        parts += [f"{units.rate(between.collectives.rate)} there with NCCL"] * faster
    return f"Measured: {', '.join(parts)}"


def one_or_each(numbers: Sequence[int]) -> str:
    return str(max(numbers, default=0)) if len(set(numbers)) <= 1 else str(list(numbers))
