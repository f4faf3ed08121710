"""What an adapter records of how it was trained. docs/checkpoint-format.md describes it."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ...errors import UserError, describe_invalid
from ..tensor_files import read_metadata

METADATA_KEY = "shardline"  # in the file of weights, so it goes where they go, and is gone if PEFT writes them anew


class Relative(BaseModel):
    """Another adapter."""

    name: str
    fingerprint: str


class Signature(BaseModel):
    """Of a model's weights. In one type two models are told apart exactly, and otherwise as far as rounding lets."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    dtype: str
    sha256: str
    values: bytes  # float32


class Provenance(BaseModel):
    model: str
    weights: Signature | None  # the model's; None for random ones
    parents: list[Relative]  # that were merged into it
    base: Signature | None  # of the model with those
    continues: list[Relative]  # its own earlier states
    precision: Literal["float32", "bfloat16", "float16"]
    markup: dict[str, Any] | None  # the job's keys; None if it never saw a conversation


def read_provenance(path: Path) -> Provenance | None:
    text = read_metadata(path).get(METADATA_KEY)
    try:
        return Provenance.model_validate_json(text) if text else None
    except ValidationError as error:
        raise UserError(f"{path} is damaged. Copy it again from its origin.\n{describe_invalid(error)}") from None
