"""How long a stage waits for its new weights, which are gathered behind its first forward pass."""

from ...models.decoder import Recomputed
from ...parallel.data.buckets import gather_bucket_elements
from . import timing
from .candidate import Candidate, Stage, once_for_each_kind


@once_for_each_kind
def wait_for_weights(
    candidate: Candidate, stage: Stage, recomputed: Recomputed, gather_seconds: float, forward_seconds: float
) -> float:
    """The earliest that the pass could start, and find all its weights there in time."""
    trained = candidate.model.size(stage).trained
    if not (gather_seconds and trained):
        return 0
    needed = gather_bucket_elements(trained) / 2  # the rest of a block's last bucket
    start = computed = 0.0
    for weights, share in _parts_of_forward_pass(candidate, stage, recomputed):
        if weights:
            needed += weights
            start = max(start, gather_seconds * min(1, needed / trained) - computed)
        computed += share * forward_seconds
    return start


def _parts_of_forward_pass(candidate: Candidate, stage: Stage, recomputed: Recomputed) -> list[tuple[float, float]]:
    """The embedding, each block and the head: the trained weights that it adds, and its share of the time."""
    model, headless, in_blocks = candidate.model, stage._replace(is_last=False), 1.0
    if stage.is_last:
        without, whole = (
            timing.stage_times(candidate, each, recomputed, deferring=False) for each in (headless, stage)
        )
        in_blocks = without.forward / whole.forward
    layers = [model.costs(range(layer, layer + 1)).size.trained for layer in stage.layers]
    blocks = [(weights / 2, in_blocks / (2 * len(layers))) for weights in layers for _ in range(2)]
    before_head = model.size(headless).trained
    return [(before_head - sum(layers), 0), *blocks, (model.size(stage).trained - before_head, 1 - in_blocks)]
