"""What a checkpoint holds beside its tensors. These fields are part of the format: docs/checkpoint-format.md."""

import hashlib
from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from ..checkpoints_tools.manifest import Record
from ..corpus.examples import Examples
from ..corpus.order import BatchOrder
from .loss_scale import LossScale

SAMPLED_EXAMPLES = 64
NEXT_EXAMPLES = 8


class Sums(BaseModel):
    """Over some steps."""

    steps: NonNegativeInt = 0
    skipped_steps: int = 0
    examples: int = 0
    tokens: int = 0
    flops: int = 0
    seconds: float = 0.0
    finite_losses: int = 0
    loss: float = 0.0  # of the finite ones
    scored_examples: int = 0
    metrics: dict[str, float] = {}  # over the examples of those steps


class History(BaseModel):
    whole_run: Sums = Sums()
    unlogged: Sums = Sums()
    log_lines: list[dict[str, Any]] = []


class DataIdentity(Record):
    """The tokens are hashed whole. A sample is enough to tell whether they were cut into the same examples."""

    tokens_sha256: str
    rows: int
    tokens: int
    examples: int
    longest_example: int
    sample_sha256: str

    @classmethod
    def of(cls, examples: Examples) -> "DataIdentity":
        sample = hashlib.sha256()
        for place in range(SAMPLED_EXAMPLES):
            for example in examples[place * (len(examples) - 1) // (SAMPLED_EXAMPLES - 1)]:
                sample.update(np.concatenate([[len(example.ids)], example.ids, example.labels], dtype="<i8").tobytes())
        return cls(
            tokens_sha256=examples.digest,
            rows=examples.rows,
            tokens=examples.tokens,
            examples=len(examples),
            longest_example=examples.longest,
            sample_sha256=sample.hexdigest(),
        )


class Origin(Record):
    run: str  # random; made at step 0, and kept on resuming
    attempt: int  # counts starts and resumptions: one more than any in output_dir, or in the checkpoint resumed from
    source: str | None  # the fingerprint of the weights at step 0; None for random ones


class SavedState(Record):
    origin: Origin
    step: NonNegativeInt
    updates: NonNegativeInt  # the steps that were not skipped
    loss_scale: LossScale
    order: BatchOrder
    next_examples: list[int]  # the first few of the next step, in case another torch shuffles differently
    data: DataIdentity
    history: History
    job: dict[str, Any]
    lora_scale: float | None = None
    frozen_source: str | None = None  # the fingerprint of the weights under a LoRA adapter
    reference_source: str | None = None  # and of those that gave DPO's reference values
