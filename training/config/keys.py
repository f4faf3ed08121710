"""Sorts a job's keys: each is honoured, or harmless and reported as ignored, or refused by name."""

import difflib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from ...corpus.settings import Keys, MediaKeys
from ...corpus.text.templates import takes_media
from ...errors import UserError, describe_invalid
from .deepspeed_file import read_deepspeed_file
from .key_tables import FEATURE_NAMES, IGNORED, OFF, OFF_IS_ABSENT, OLD_NAMES, UNSUPPORTED
from .method_keys import ExportSettings, FreezeKeys, LoraKeys, PreferenceKeys, QuantisationKeys, TowerKeys
from .settings import EvaluationKeys, Settings

KeyGroup = TypeVar("KeyGroup", bound=Keys)

_IGNORED_BECAUSE = {key: reason for reason, keys in IGNORED.items() for key in keys.split()}
_SETTINGS = {*Settings.model_fields, *ExportSettings.model_fields}
_KNOWN = sorted({*_SETTINGS, *_IGNORED_BECAUSE, *UNSUPPORTED, *OLD_NAMES})
_ELSEWHERE = "they apply to another stage, finetuning_type, template or command, or to evaluation"


def read_settings(job: Mapping[str, object]) -> tuple[Settings, list[str]]:
    """The settings, and a notice for each group of ignored keys."""
    given = _given(job)
    current = {OLD_NAMES.get(key, key): value for key, value in given.items()}
    file = given.get("deepspeed")
    implied, notices = ({}, []) if file is None else read_deepspeed_file(str(file), "offload_optimizer" in given)
    wanted = Settings.model_fields.keys() - _inapplicable(current)
    settings, ignoring = _sort(Settings, {key: implied[key] for key in implied.keys() - current} | given, wanted)
    for key, value in implied.items():
        if getattr(settings, key) != value:
            raise UserError(
                f"The job sets `{key}` to {getattr(settings, key)}, but {settings.deepspeed} means {value}. Write "
                '"auto" in that file, or make the two agree.'
            )
    return settings, [*notices, *ignoring]


def read_export_settings(job: Mapping[str, object]) -> tuple[ExportSettings, list[str]]:
    """A training job's keys may be there too, if what that job trained is among what is exported."""
    given = _given(job)
    settings, notices = _sort(ExportSettings, given, ExportSettings.model_fields)
    if "output_dir" in given:
        trained = Path(str(given["output_dir"])).expanduser().resolve()
        named = (settings.model_name_or_path, *settings.adapter_name_or_path)
        if not any(Path(name).expanduser().resolve().is_relative_to(trained) for name in named):
            raise UserError(
                f"This would export the model without what was trained into output_dir {given['output_dir']}. Give "
                "that folder in adapter_name_or_path, or remove `output_dir`."
            )
    return settings, notices


def _given(job: Mapping[str, object]) -> dict[str, object]:
    """A null value is the same as no key, except where LLaMA-Factory gives it a meaning of its own."""

    def is_absent(key: str, value: object) -> bool:
        if value is None:
            return key != "enable_thinking"
        return OLD_NAMES.get(key, key) in OFF_IS_ABSENT and str(value).lower() in (*OFF, "")

    return {key: value for key, value in job.items() if not is_absent(key, value)}


def _inapplicable(job: Mapping[str, object]) -> set[str]:
    """Their values are not even checked."""
    stage, method = job.get("stage", "sft"), job.get("finetuning_type", "lora")
    applies: list[tuple[Collection[str], object]] = [
        (LoraKeys.model_fields, method == "lora"),
        (QuantisationKeys.model_fields, "quantization_bit" in job),
        (FreezeKeys.model_fields, method == "freeze"),
        (PreferenceKeys.model_fields, stage == "dpo"),
        (
            ("ref_model", "ref_model_adapters", "ref_model_quantization_bit"),
            job.get("pref_loss") not in ("orpo", "simpo"),
        ),
        (("ref_model_quantization_bit",), "ref_model" in job),
        (("default_system", "enable_thinking", "preserve_thinking", "response_column"), stage != "pt"),
        ([*MediaKeys.model_fields, *TowerKeys.model_fields], takes_media(job.get("template"))),
        (EvaluationKeys.model_fields, "do_eval" in job or "eval_strategy" in job),
    ]
    return {key for keys, holds in applies if not holds for key in keys}


def _sort(group: type[KeyGroup], given: Mapping[str, object], wanted: Collection[str]) -> tuple[KeyGroup, list[str]]:
    honoured, problems = {}, []
    spellings: dict[str, str] = {}
    ignored: dict[str, list[str]] = {}
    for written, value in given.items():
        key = OLD_NAMES.get(written, written)
        if key in wanted:
            if key in honoured:
                problems.append(f"  `{spellings[key]}` and `{written}` are one key under two names. Keep one.")
            honoured[key], spellings[key] = value, written
        elif key in _SETTINGS or key in _IGNORED_BECAUSE:
            ignored.setdefault(_IGNORED_BECAUSE.get(key, _ELSEWHERE), []).append(written)
        elif key not in UNSUPPORTED:
            hint = "".join(f" Did you mean `{near}`?" for near in difflib.get_close_matches(key, _KNOWN, n=1))
            problems.append(f"  `{key}` is not a known key.{hint or ' Remove it.'}")
        elif str(value).lower() not in UNSUPPORTED[key]:
            feature = (
                f"{FEATURE_NAMES[key]} (`{written}: {value}`)" if key in FEATURE_NAMES else f"`{written}: {value}`"
            )
            problems.append(f"  {feature} is not supported in this version. Remove the key.")
    try:
        settings = group.model_validate(honoured)
    except ValidationError as error:
        problems.append(describe_invalid(error, spellings))
    if problems:
        raise UserError("The job cannot run:\n" + "\n".join(problems))
    return settings, [f"Ignoring {', '.join(keys)}: {reason}." for reason, keys in ignored.items()]
