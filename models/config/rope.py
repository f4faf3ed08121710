"""Rotary positions: the frequencies of each scaling kind."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator, model_validator
from torch import Tensor

from .sizes import Positions, Share


class RopeKeys(BaseModel):
    """transformers 4 writes the first two into a config, and version 5 writes both into the third."""

    rope_theta: PositiveFloat = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    @field_validator("rope_scaling", "rope_parameters")
    @classmethod
    def _for_all_layers(cls, given: dict[str, Any] | None) -> dict[str, Any] | None:
        if given and any(isinstance(value, dict) for value in given.values()):
            raise ValueError("it should be one set of parameters, and not one for each type of layer")
        return given

    @property
    def rope_in_force(self) -> dict[str, Any]:
        """As transformers 5 reads them: `rope_scaling` replaces all of `rope_parameters`, even its theta."""
        given = self.rope_scaling or self.rope_parameters or {}
        flags = {"truncate": bool(given["truncate"])} if "truncate" in given else {}  # only here null is not absent
        stated = {key: value for key, value in given.items() if value is not None}
        return {"rope_theta": self.rope_theta} | stated | flags


class Rope(BaseModel):
    """Fields are named as in the `rope_parameters` of config.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"]
    rope_theta: Annotated[float, Field(gt=1)]
    original_max_position_embeddings: Positions
    partial_rotary_factor: Share = 1
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    @model_validator(mode="after")
    def _check_scaling_fields(self) -> "Rope":
        needed = {"default": set(), "llama3": {"factor", "low_freq_factor", "high_freq_factor"}}
        if missing := needed.get(self.rope_type, {"factor"}) - self.model_fields_set:
            raise ValueError(f"RoPE scaling `{self.rope_type}` needs {', '.join(sorted(missing))}")
        return self

    def turned(self, head_size: int) -> int:
        """How many of a head's channels, from the first."""
        return int(head_size * self.partial_rotary_factor)

    def token_frequencies(self, channels: int, lengths: Sequence[int], tokens: Sequence[int]) -> Tensor:
        """`[1, channels / 2]` or, where they depend on the examples' `lengths`, a row for so many `tokens` of each."""
        if self.rope_type != "dynamic":
            return self._static_frequencies(channels)[None]
        stretches = [self.factor * max(0, length / self.original_max_position_embeddings - 1) + 1 for length in lengths]
        bases = [self.rope_theta * stretch ** (channels / (channels - 2)) for stretch in stretches]
        by_example = torch.stack([_frequencies(base, channels) for base in bases])
        return by_example.repeat_interleave(torch.tensor(tokens), dim=0)

    @property
    def amplitude(self) -> float:
        """The factor on both cosine and sine."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1.0))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _static_frequencies(self, channels: int) -> Tensor:
        """Every kind blends the plain frequencies with those slowed by `factor`."""
        plain = _frequencies(self.rope_theta, channels)
        if self.rope_type == "default":
            return plain
        if self.rope_type == "llama3":
            turns = plain * (self.original_max_position_embeddings / math.tau)
            slowed = (self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)
        elif self.rope_type == "yarn":
            slowed = self._yarn_ramp(channels)
        else:
            slowed = torch.ones_like(plain)
        return torch.lerp(plain, plain / self.factor, slowed.clamp(0, 1))

    def _yarn_ramp(self, channels: int) -> Tensor:
        def channel_that_turns(times: float) -> float:
            """Within the original context."""
            return channels / 2 * math.log(self.original_max_position_embeddings / times / math.tau, self.rope_theta)

        first, last = channel_that_turns(self.beta_fast), channel_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, channels - 1)
        return (torch.arange(channels // 2) - first) / (last - first or 1e-3)


def _frequencies(base: float, channels: int) -> Tensor:
    # In fp32, as published models were trained: at late positions, exact frequencies would give other angles.
    frequencies: Tensor = 1.0 / base ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    return frequencies
