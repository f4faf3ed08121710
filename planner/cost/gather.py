"""How long a stage waits for its new weights, which are gathered behind its first forward pass."""

from ...parallel.data.buckets import bucket_elements
from .candidate import Candidate, Stage, once_for_each_kind


@once_for_each_kind
def wait_for_weights(candidate: Candidate, stage: Stage, gather_seconds: float, forward_seconds: float) -> float:
    """The earliest that the pass could start, and find all its weights there in time."""
    trained = candidate.model.size(stage).trained
    if not (gather_seconds and trained):
        return 0
    needed = bucket_elements(trained) / 2  # the rest of a block's last bucket
    start = computed = 0.0
    for weights, share in _parts_of_forward_pass(candidate, stage):
        if weights:
            needed += weights
            start = max(start, gather_seconds * min(1, needed / trained) - computed)
        computed += share * forward_seconds
    return start


def _parts_of_forward_pass(candidate: Candidate, stage: Stage) -> list[tuple[float, float]]:
    """The embedding, each block and the head: the trained weights that it adds, and its share of the time."""
    model = candidate.model
    layers = [model.costs(range(layer, layer + 1)).size.trained for layer in stage.layers]
    blocks = [(weights / 2, 1 / (2 * len(layers))) for weights in layers for _ in range(2)]
    before_head = model.size(stage._replace(is_last=False)).trained
    return [(before_head - sum(layers), 0), *blocks, (model.size(stage).trained - before_head, 0)]
