"""Sorts a job's keys: each is honoured, or harmless and reported as ignored, or refused by name."""

import difflib
from collections.abc import Mapping

from pydantic import ValidationError

from ..errors import UserError, describe_invalid
from .settings import Settings

# They cannot change the trained weights. Each group is reported in one line, with its reason.
IGNORED = {
    "every node saves its own part of a checkpoint, and none needs a shared disk": "save_on_each_node",
    "this version reports only to the terminal, trainer_log.jsonl and trainer_state.json": """
        plot_loss report_to run_name logging_dir""",
    "they apply to another stage or finetuning_type, or to evaluation": """
        lora_rank lora_alpha lora_dropout lora_target additional_target use_rslora create_new_adapter
        freeze_trainable_layers freeze_trainable_modules freeze_extra_modules
        pref_beta pref_loss pref_ftx dpo_label_smoothing simpo_gamma dpo_beta dpo_loss dpo_ftx
        quantization_method quantization_type double_quantization default_system enable_thinking preserve_thinking
        per_device_eval_batch_size eval_steps compute_accuracy buffer_size
        freeze_vision_tower freeze_multi_modal_projector image_max_pixels video_max_pixels video_fps video_maxlen
        media_dir""",
    "they do not change the result here": """
        trust_remote_code flash_attn use_fast_tokenizer overwrite_cache data_shared_file_system upcast_layernorm
        dataloader_num_workers dataloader_pin_memory ddp_find_unused_parameters local_rank gradient_checkpointing
        use_reentrant_gc enable_liger_kernel use_unsloth_gc low_cpu_mem_usage save_safetensors
        ignore_pad_token_for_loss include_num_input_tokens_seen include_effective_tokens_per_second
        sequence_parallel use_distributed_optimizer recompute_granularity log_level""",
}

# Features that would change the result and are not built, each with the values that leave it off.
_OFF = ("false", "0", "0.0", "no")
UNSUPPORTED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        """adapter_name_or_path deepspeed fsdp eval_dataset val_size do_eval do_predict eval_strategy
        evaluation_strategy load_best_model_at_end tokenized_path streaming interleave_probs neat_packing
        train_on_prompt mask_history resize_vocab add_tokens add_special_tokens new_special_tokens rope_scaling
        pure_bf16 quantization_bit use_dora pissa_init loraplus_lr_ratio ref_model ref_model_adapters
        label_smoothing_factor neftune_noise_alpha freeze_language_model tf32
        virtual_pipeline_model_parallel_size""".split(),  # noqa: SIM905
        _OFF,
    ),
    "do_train": ("true", "1", "yes"),
    "logging_strategy": ("steps",),
    "mix_strategy": ("concat",),
    "context_parallel_size": ("1",),
}

_IGNORED_BECAUSE = {key: reason for reason, keys in IGNORED.items() for key in keys.split()}


def read_settings(job: Mapping[str, object]) -> tuple[Settings, list[str]]:
    """The settings, and a notice for each group of ignored keys. A null value is the same as no key."""
    known = [*Settings.model_fields, *_IGNORED_BECAUSE, *UNSUPPORTED]
    honoured, problems = {}, []
    ignored: dict[str, list[str]] = {}
    for key, value in job.items():
        if key not in known:
            hint = "".join(f" Did you mean `{near}`?" for near in difflib.get_close_matches(key, known, n=1))
            problems.append(f"  `{key}` is not a known key.{hint or ' Remove it.'}")
        elif value is None or (key == "report_to" and value == "none"):
            continue
        elif key in _IGNORED_BECAUSE:
            ignored.setdefault(_IGNORED_BECAUSE[key], []).append(key)
        elif key not in UNSUPPORTED:
            honoured[key] = value
        elif str(value).lower() not in UNSUPPORTED[key]:
            problems.append(f"  `{key}: {value}` is not supported in this version. Remove the key.")
    try:
        settings = Settings.model_validate(honoured)
    except ValidationError as error:
        problems.append(describe_invalid(error))
    if problems:
        raise UserError("The job cannot run:\n" + "\n".join(problems))
    return settings, [f"Ignoring {', '.join(keys)}: {reason}." for reason, keys in ignored.items()]
