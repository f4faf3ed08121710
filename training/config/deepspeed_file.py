"""Takes from a DeepSpeed file what decides the result, and permission to offload. The layout replaces the rest."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ...checkpoints_tools.hf_folder import read_json_object
from ...errors import UserError
from .key_tables import OFF
from .settings import Settings

JOB_KEYS = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.betas.0": "adam_beta1",
    "optimizer.params.betas.1": "adam_beta2",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "tensor_parallel.autotp_size": "tensor_model_parallel_size",
}

_HARMLESS = """zero_optimization.* zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
    *_comment* steps_per_print *_breakdown dump_state
    fp16.*loss_scale* fp16.initial_scale_power fp16.*hysteresis fp16.auto_cast fp16.opt_level
    b*16.immediate_grad_update b*16.check_grad_overflow
    comms_* monitor_config.* tensorboard.* wandb.* csv_monitor.* flops_profiler.* activation_checkpointing.* aio.*
    checkpoint.* data_types.* communication_data_type prescale_gradients gradient_predivide_factor sparse_gradients
    mics_* tensor_parallel.tp* optimizer.params.torch_adam""".split()  # noqa: SIM905

_ONLY_VALUES = {
    "optimizer.type": ("adam", "adamw"),
    "optimizer.params.adam_w_mode": ("true",),
    "amp.enabled": ("false",),
}

_OFFLOADING = {"zero_optimization.offload_optimizer.device", "zero_optimization.cpu_offload"}

_UNUSED = {
    "*.offload_param.device": "offloading weights",
    "*.offload_optimizer.nvme_path": "NVMe",
    "*.zero_quantized_*": "quantised transfers",
    "fp16.loss_scale": "a fixed loss scale",
}

_IN_PLACE_OF_STAGE = {
    "0": "optimizer state is sharded over data-parallel ranks all the same",
    "1": "optimizer state is sharded over data-parallel ranks here too",
    "2": "optimizer state is sharded over data-parallel ranks, and gradients cross a link once a step",
    "3": "tensor and pipeline parallelism split the model, so weights are never gathered",
}


def read_deepspeed_file(name: str, job_decides_offloading: bool) -> tuple[dict[str, object], list[str]]:
    """The job keys that it sets, and one line on what became of it."""
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"`deepspeed` names {path}, which does not exist. Correct the path, or remove the key.")
    values = {key: value for key, value in _flattened(read_json_object(path)) if value not in ("auto", None)}
    if not values.get("tensor_parallel.autotp_size"):
        values.pop("tensor_parallel.autotp_size", None)
    keys = {}
    for key, value in values.items():
        if key in JOB_KEYS:
            keys[JOB_KEYS[key]] = _checked(path, key, value)
        elif key.startswith("scheduler."):
            raise UserError(
                f"{path} has a `scheduler`. Remove it, and set lr_scheduler_type and warmup_steps in the job."
            )
        elif str(value).lower() not in _ONLY_VALUES.get(key, ()) and not any(fnmatch(key, form) for form in _HARMLESS):
            raise UserError(
                f"{path} sets `{key}` to {value!r}, which is not supported. Check its spelling, or remove it."
            )
    stage = str(values.get("zero_optimization.stage", 0))
    if stage not in _IN_PLACE_OF_STAGE:
        raise UserError(f"{path} sets `zero_optimization.stage` to {stage}. It should be 0, 1, 2 or 3.")
    in_use = [key for key, value in values.items() if str(value).lower() not in OFF]
    if _OFFLOADING & set(in_use) and not job_decides_offloading:
        keys["offload_optimizer"] = "auto"
    unused = [feature for form, feature in _UNUSED.items() if any(fnmatch(key, form) for key in in_use)]
    taken = ", ".join(f"{key}={value}" for key, value in keys.items()) or "no key"
    return keys, [
        f"{path} sets {taken}. In place of ZeRO stage {stage}, {_IN_PLACE_OF_STAGE[stage]}"
        + "".join(f"; there is no use of {feature}" for feature in unused)
        + "."
    ]


def _checked(path: Path, key: str, value: object) -> object:
    field = Settings.model_fields[JOB_KEYS[key]]
    try:
        return TypeAdapter(field.rebuild_annotation()).validate_python(value)
    except ValidationError as error:
        raise UserError(f'{path} sets `{key}` to {value!r}. {error.errors()[0]["msg"]}, or "auto".') from None


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        if isinstance(value, dict | list) and prefix.count(".") < 3:
            yield from _flattened(value if isinstance(value, dict) else dict(enumerate(value)), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
