"""Times Unsloth on the LoRA job: `python benchmarks lora_peer ROWS NAME... RESULT.json`.

ROWS lists the micro-batches to try, as in 4,8. A setting that fails is left out of the result.
"""

import functools
import gc
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from baselines.peer_settings import Setting, write_timings
from baselines.peer_steps import Step, adamw_step
from baselines.unsloth_setup import adapted, random_base
from harness.jobs.lora_job import CONFIG, DROPOUT, RANK, RANK_WITH_DROPOUT, ROW_TOKENS

TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

_loaded: dict[tuple[int, float], Any] = {}


def _model(rank: int, dropout: float) -> Any:
    """One at a time. Unsloth patches the layers for their adapters, so other adapters get a new base."""
    if (rank, dropout) not in _loaded:
        if _loaded:
            for parameter in _loaded.popitem()[1].parameters():  # which frees them, whoever still holds the model
                parameter.grad, parameter.data = None, parameter.new_empty(0)
            gc.collect()
        _loaded[rank, dropout] = adapted(random_base(CONFIG, ROW_TOKENS), rank, TARGETS, dropout)
    return _loaded[rank, dropout]


def in_bf16(rank: int, dropout: float) -> Step:
    return adamw_step(_model(rank, dropout), autocast=True)


@functools.cache
def in_fp8() -> Step:
    """What `load_in_fp8=True` makes of the frozen weights through torchao, without its round trip through files."""
    model = _model(RANK, 0.0)
    loader = importlib.import_module("unsloth.models.loader_utils")
    quantize = importlib.import_module("torchao.quantization").quantize_
    quantize(model, loader._get_torchao_fp8_config("row"), lambda module, name: name.endswith(".base_layer"))
    loader._tag_model_with_fp8_torchao_config(model, "row")
    return adamw_step(model, autocast=True)


# FP8 is last, as it changes the model of the one before.
SETTINGS: dict[str, Callable[[], Step]] = {
    "rank16": functools.partial(in_bf16, RANK_WITH_DROPOUT, DROPOUT),
    "rank8": functools.partial(in_bf16, RANK, 0.0),
    "fp8": in_fp8,
}


def main(rows: str, *others: str) -> int:
    *names, result = others
    wanted, sizes = [name for name in SETTINGS if name in names], list(map(int, rows.split(",")))
    settings = [Setting(f"Unsloth {name}", size, SETTINGS[name], ROW_TOKENS) for name in wanted for size in sizes]
    return write_timings([settings], CONFIG["vocab_size"], Path(result))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 3 and set(sys.argv[2:-1]) <= set(SETTINGS) else __doc__)
