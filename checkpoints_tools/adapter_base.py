"""Whether adapters are applied to the weights that they were trained on."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import torch
from torch import Tensor

from ..errors import UserError
from ..models.architecture import Architecture
from ..models.shards import tensor_shapes
from ..parallel.shards import Piece
from .adapter import Adapter
from .merging import merged
from .rounding import whole_rows
from .weights import middle_row


def sampled_pieces(architecture: Architecture) -> list[Piece]:
    """With the head, so that saving a tied model untied is no change."""
    shapes = tensor_shapes(replace(architecture, tied=False))
    return [whole_rows(middle_row(name, shape)) for name, shape in shapes.items()]


@dataclass(frozen=True)
class ModelSample:
    name: str
    values: Mapping[Piece, Tensor]  # of `sampled_pieces`

    def digests(self, adapters: Sequence[Adapter]) -> list[str]:
        """Of each way to save the model with those adapters in 16 bits. Two models that share one are the same."""
        digests = []
        for dtype in (torch.bfloat16, torch.float16):
            for summed_in in (dtype, torch.float32):
                digest = hashlib.sha256()
                for piece, value in sorted(self.values.items(), key=lambda item: item[0].name):
                    saved = merged(piece, value.to(summed_in), adapters, summed_in).to(dtype)
                    digest.update(saved.float().numpy().tobytes())
                digests.append(digest.hexdigest()[:16])
        return list(dict.fromkeys(digests))


def check_bases(model: ModelSample, adapters: Sequence[Adapter], key: str, insist: bool) -> list[str]:
    """`key` lists the adapters. Gives notices, which with `insist` include what would be refused."""
    notices, faults = [], list(_repetitions(adapters, key))
    for index, adapter in enumerate(adapters):
        known, before = adapter.provenance, adapters[:index]
        if known is None:
            named = str(adapter.config.get("base_model_name_or_path") or model.name)
            if PurePath(named).name != PurePath(model.name).name:
                notices.append(
                    f"{adapter.folder} names {named} as its model, and records no weights to compare. Make sure that "
                    f"{model.name} is the same."
                )
        elif set(known.base_digests).isdisjoint(model.digests(before)):
            parents = [each for each in before if each.fingerprint() in {one.fingerprint for one in known.parents}]
            trained_on = " + ".join([known.model, *(parent.name for parent in known.parents)])
            given = " + ".join([model.name, *(str(each.folder) for each in before)])
            difference = f"{adapter.folder} was trained on {trained_on}, and is applied to other weights: {given}."
            if set(known.base_digests).isdisjoint(model.digests(parents)):
                listed = ",".join([*(parent.name for parent in known.parents), str(adapter.folder)])
                faults.append(f"{difference} Give that model as it was then, with `{key}: {listed}`.")
            else:  # a sum of adapters, each on its own base
                notices.append(f"Warning: {difference}")
    if faults and not insist:
        raise UserError(f"{faults[0]} To go on all the same, set `allow_other_base: true`.")
    return [*notices, *(f"Warning: {fault}" for fault in faults)]


def _repetitions(adapters: Sequence[Adapter], key: str) -> list[str]:
    def states(adapter: Adapter) -> set[str]:
        earlier = adapter.provenance.continues if adapter.provenance else []
        return {adapter.fingerprint(), *(each.fingerprint for each in earlier)}

    return [
        f"{one.folder} already holds what {other.folder} learned, which would be added twice. Take {other.folder} out "
        f"of `{key}`."
        for one, other in itertools.permutations(adapters, 2)
        if other.fingerprint() in states(one)
    ]
