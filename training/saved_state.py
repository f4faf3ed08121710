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
    sample_sha256: str

    @classmethod
    def of(cls, examples: Examples) -> "DataIdentity":
        store, sample = examples.store, hashlib.sha256()
        for place in range(SAMPLED_EXAMPLES):
            example = examples[place * len(examples) // SAMPLED_EXAMPLES]
            sample.update(np.concatenate([[len(example.ids)], *example], dtype="<i8").tobytes())
        return cls(
            tokens_sha256=store.digest,
            rows=len(store.offsets) - 1,
            tokens=len(store.ids),
            examples=len(examples),
            sample_sha256=sample.hexdigest(),
        )


class SavedState(Record):
    attempt: int  # one more than that of any checkpoint in output_dir when the run started or resumed
    step: NonNegativeInt
    updates: NonNegativeInt  # the steps that were not skipped
    loss_scale: LossScale
    order: BatchOrder
    data: DataIdentity
    history: History
    job: dict[str, Any]
