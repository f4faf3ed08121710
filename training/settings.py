"""The keys that a job can set, with LLaMA-Factory's names and defaults. docs/job-keys.md explains each."""

from pathlib import Path
from typing import Annotated, Literal

import torch
import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    field_validator,
    model_validator,
)

from ..corpus.tokenizer import TEXT_ENDINGS


def _comma_separated(value: object) -> object:
    if isinstance(value, str | int):
        return [part.strip() for part in str(value).strip("[]").split(",") if part.strip()]
    return value


def _mapping(value: object) -> object:
    try:
        return yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        return value


def _no_for_false(value: object) -> object:
    return "no" if value is False else value  # YAML reads an unquoted `no` as false


def _true_or_false(value: object) -> object:
    """Only these two words: a folder may be called `1` or `on`."""
    return {"true": True, "false": False}.get(str(value).lower(), value)


Text = Annotated[str, Field(min_length=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
NumberOrText = Annotated[int | float | str | None, Field(union_mode="left_to_right")]  # YAML reads 1e-6 as text
Beta = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, protected_namespaces=()
    )

    model_name_or_path: Text
    model_revision: str | None = None
    cache_dir: str | None = None
    model_family: str | None = None
    train_from_scratch: bool = False
    stage: Literal["pt", "sft"] = "sft"
    finetuning_type: str = "lora"

    dataset: Annotated[tuple[str, ...], BeforeValidator(_comma_separated), Field(min_length=1)]
    dataset_dir: Text = "data"
    template: str | None = None
    cutoff_len: Annotated[int, Field(ge=2)] = 2048
    max_samples: PositiveInt | None = None
    packing: bool | None = None
    preprocessing_batch_size: PositiveInt = 1000
    preprocessing_num_workers: NonNegativeInt | None = None

    output_dir: Text
    overwrite_output_dir: bool = False
    save_strategy: Annotated[Literal["no", "steps", "epoch", "best"], BeforeValidator(_no_for_false)] = "steps"
    save_steps: float = 500
    save_total_limit: int | None = None
    save_only_model: bool = False
    resume_from_checkpoint: Annotated[StrictBool | str, BeforeValidator(_true_or_false)] = False
    logging_steps: PositiveFloat = 500
    logging_first_step: bool = False
    disable_tqdm: bool = False

    global_batch_size: PositiveInt | None = None
    per_device_train_batch_size: PositiveInt = 8
    gradient_accumulation_steps: PositiveInt = 1
    num_train_epochs: PositiveFloat = 3.0
    max_steps: int = -1
    seed: Seed = 42
    data_seed: Seed | None = None
    disable_shuffling: bool = False
    dataloader_drop_last: bool = False

    learning_rate: NonNegativeFloat = 5e-5
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: Annotated[dict[str, NumberOrText], BeforeValidator(_mapping)] = {}
    warmup_steps: NonNegativeFloat = 0
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0
    optim: Literal["adamw_torch", "adamw_torch_fused"] = "adamw_torch"
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.999
    adam_epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    bf16: bool = False
    fp16: bool = False

    tensor_model_parallel_size: PositiveInt | None = None
    pipeline_model_parallel_size: PositiveInt | None = None
    layers_per_stage: Annotated[tuple[NonNegativeInt, ...] | None, BeforeValidator(_comma_separated)] = None
    micro_batch_tokens: PositiveInt | None = None
    recompute_layers: NonNegativeInt | None = None
    disable_gradient_checkpointing: bool = False
    pipeline_warmup: NonNegativeInt | None = None
    use_cpu: bool = False
    ddp_timeout: Annotated[int, Field(gt=0, le=10**9)] = 1800

    @field_validator("template")
    @classmethod
    def _known_template(cls, template: str) -> str:
        if template not in TEXT_ENDINGS:
            raise ValueError(f"it should be one of {', '.join(TEXT_ENDINGS)}, or be left out")
        return template

    @field_validator("logging_steps", "warmup_steps", "save_steps")
    @classmethod
    def _share_or_count(cls, value: float) -> float:
        if value > 1 and value != int(value):
            raise ValueError("it should be a whole number, or below 1 for a share of all steps")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> "Settings":
        if self.finetuning_type != "full":
            origin = "" if "finetuning_type" in self.model_fields_set else " (the default)"
            raise ValueError(
                f"`finetuning_type` is {self.finetuning_type}{origin}, but only `full` is supported: set it"
            )
        if self.bf16 and self.fp16:
            raise ValueError("`bf16` and `fp16` are both set: choose one")
        if self.disable_gradient_checkpointing and self.recompute_layers:
            raise ValueError("`disable_gradient_checkpointing` contradicts `recompute_layers`: remove one")
        return self

    @property
    def output_path(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def resume_path(self) -> Path | None:
        named = self.resume_from_checkpoint
        return Path(named).expanduser() if named and isinstance(named, str) else None

    @property
    def demands_checkpoints(self) -> bool:
        """Or only has them by default, and would rather train without than stop."""
        return bool({"save_strategy", "save_steps"} & self.model_fields_set)

    @property
    def checkpoints_kept(self) -> int | None:
        """As in transformers, a limit below 1 is none."""
        return self.save_total_limit if (self.save_total_limit or 0) > 0 else None

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    def global_batch(self, ranks: int) -> int:
        return self.global_batch_size or self.per_device_train_batch_size * self.gradient_accumulation_steps * ranks

    @property
    def stages(self) -> int | None:
        return self.pipeline_model_parallel_size or len(self.layers_per_stage or ()) or None
