"""Fills in what a job leaves open of its plan, by rules of thumb."""

from dataclasses import replace

from ..models.architecture import Architecture
from .layout import choose_layout
from .memory import activation_bytes, check_state_fits, state_bytes
from .plan import Cluster, Plan, Wishes, Workload
from .stages import check_split, split_layers

GPU_TOKENS = (8192, 4096)  # a micro-batch, best first; smaller ones are bound by kernel launches
CPU_TOKENS = (1024,)
MICRO_BATCHES_PER_STAGE = 4  # fewer leave a pipeline idle for over a fifth of the step
EAGER_MEMORY = 1.5  # unfused norms keep their fp32 intermediates
USABLE_MEMORY = 0.8  # the rest is for logits, temporaries, NCCL and fragmentation


def make_plan(architecture: Architecture, cluster: Cluster, workload: Workload, wishes: Wishes) -> Plan:
    """Takes the largest micro-batch whose activations fit. If none does, every layer is recomputed."""
    layout = choose_layout(architecture, cluster, wishes)
    layers_per_stage = wishes.layers_per_stage or split_layers(architecture, layout.pp, workload.longest_example)
    check_split(architecture, layout.pp, layers_per_stage)
    state = state_bytes(architecture, layout, layers_per_stage, workload)
    check_state_fits(state, layout, cluster)
    crosses_nodes = layout.pp > 1 and len(cluster.node_sizes) > 1
    warmup = int(crosses_nodes) if wishes.pipeline_warmup is None else wishes.pipeline_warmup

    # A pack of conversations counts as one example, and is longer than any of them.
    most_tokens = workload.examples_per_step * max(workload.longest_example, workload.mean_example or 0) // layout.dp
    if layout.pp > 1:
        usual_tokens = workload.examples_per_step * (workload.mean_example or workload.longest_example) // layout.dp
        most_tokens = usual_tokens // (MICRO_BATCHES_PER_STAGE * layout.pp)
    recompute_layers = max(layers_per_stage)
    for target in CPU_TOKENS if cluster.gpu_bytes is None else GPU_TOKENS:
        tokens = wishes.micro_batch_tokens or max(workload.longest_example, min(target, most_tokens))
        plan = Plan(layout, layers_per_stage, tokens, 0, warmup, defer_weight_gradients=False)
        needed = state + activation_bytes(architecture, plan, workload) * (EAGER_MEMORY if cluster.why_eager else 1)
        if cluster.gpu_bytes is None or needed <= USABLE_MEMORY * cluster.gpu_bytes:
            recompute_layers = 0
            break
    if wishes.recompute_layers is not None:
        recompute_layers = wishes.recompute_layers
    # Deferring would keep what recomputation frees and, under TP, leave the collectives nothing to hide behind.
    # LoRA's weight gradients are too small to fill a wait.
    defer = layout.pp > 1 and layout.tp == 1 and recompute_layers == 0 and not workload.tuning.lora
    return replace(plan, recompute_layers=recompute_layers, defer_weight_gradients=defer)
