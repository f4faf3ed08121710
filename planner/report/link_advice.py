"""What a cluster's links mean for training, told through one common model."""

from collections.abc import Iterator

from ...models.architecture import read_architecture
from ...models.flops import TrainingFlops
from ...models.shards import parameter_count
from ...models.tuning import FULL
from .. import units
from ..cost.traffic import GRADIENT_BYTES
from ..spec.cluster import Cluster

LLAMA_7B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
LORA_WEIGHTS = 20e6  # rank 8 on all its projections
ROW_TOKENS = 2048
VALUE_BYTES = 2
COLLECTIVES_A_LAYER = 10
BEARABLE_TP_SHARE = 0.5  # of the compute time; about half of it is hidden


def what_links_mean(cluster: Cluster) -> Iterator[str]:
    architecture = read_architecture(LLAMA_7B, "Llama-7B")
    flops = TrainingFlops.of(architecture, FULL).of_length(ROW_TOKENS) / ROW_TOKENS
    token_bytes, weights = architecture.hidden_size * VALUE_BYTES, parameter_count(architecture)
    ranks, nodes = max(cluster.node_sizes.values()), len(cluster.node_sizes)
    if ranks > 1:
        sending = (
            COLLECTIVES_A_LAYER * architecture.layers * token_bytes * (ranks - 1) / cluster.inside.collectives.rate
        )
        share = sending / (flops / min(device.flops for device in cluster.devices))
        verdict = "suits TP" if share < BEARABLE_TP_SHARE else "is too slow for that: stages or replicas will do better"
        yield f"TP {ranks} would send for {share:.0%} as long as it computes. The link inside a node {verdict}."
    if nodes > 1:
        ring = (nodes - 1) / nodes / cluster.between.collectives.rate
        yield (
            f"ZeRO-3 would wait {units.seconds(2 * weights * VALUE_BYTES * ring)} for weights in every round of "
            "micro-batches."
        )
        full, lora = (units.seconds(count * (GRADIENT_BYTES + VALUE_BYTES) * ring) for count in (weights, LORA_WEIGHTS))
        yield f"DP across nodes costs {full} a step in full training, and {lora} with LoRA."
        carried = cluster.between.stages.rate / token_bytes / min(2, nodes - 1)  # a middle node sends both ways
        computed = sum(device.flops for device in cluster.devices) / flops
        verdict = (
            "So the link hides behind the compute."
            if carried > computed
            else "So the link is the limit. A larger model suffers less, and `pipeline_compression: int8` "
            "nearly halves the bytes."
        )
        yield (
            f"A pipeline across nodes can carry {carried:,.0f} tokens/s, and the ranks can compute at most "
            f"{computed:,.0f}. {verdict}"
        )
