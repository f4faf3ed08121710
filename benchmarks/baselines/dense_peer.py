"""Times Megatron-Core with Transformer Engine on the 8-layer job: `python benchmarks dense_peer ROWS NAME... RESULT`.

ROWS lists the micro-batches to try, as in 2,4. A setting that fails is left out of the result, which is JSON.
"""

import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from baselines.megatron_setup import model_and_step, transformer_config
from baselines.peer_settings import Setting, write_timings
from baselines.peer_steps import Step
from harness.jobs.job import CONFIG

VOCABULARY = CONFIG["vocab_size"]
# With FP8's formats. They share a model in this order, since bf16 would keep the cached FP8 weights in memory, and
# the others would go on updating the scales of `delayed`.
RECIPES = {"bf16": None, "tensorwise": "hybrid", "blockwise": "e4m3", "delayed": "hybrid"}
IN_FP8 = {"delayed_fp8_param": "delayed", "tensorwise_fp8_param": "tensorwise"}
NAMES = (*RECIPES, *IN_FP8)


def _config(**keys: object) -> Any:
    return transformer_config(CONFIG, fused_single_qkv_rope=True, **keys)


@functools.cache
def _shared() -> tuple[Any, Step]:
    return model_and_step(_config(), VOCABULARY)


def with_recipe(recipe: str) -> Step:
    model, step = _shared()
    if RECIPES[recipe]:  # both are read in every forward pass
        model.config.fp8, model.config.fp8_recipe = RECIPES[recipe], recipe
    return step


@functools.cache
def with_weights_in_fp8(recipe: str) -> Step:
    """Also with the MLP that fuses casts into SwiGLU, which caches no weights and so pays only with these."""
    config = _config(fp8=RECIPES[recipe], fp8_recipe=recipe, fp8_param=True)
    return model_and_step(config, VOCABULARY, use_te_op_fuser=True)[1]


def groups(names: Sequence[str], sizes: Sequence[int]) -> Iterator[list[Setting]]:
    shared = {name: functools.partial(with_recipe, name) for name in RECIPES}
    alone = ({name: functools.partial(with_weights_in_fp8, recipe)} for name, recipe in IN_FP8.items())
    for group in (shared, *alone):
        yield [Setting(f"Megatron-Core {name}", rows, group[name]) for name in group if name in names for rows in sizes]


def main(rows: str, *others: str) -> int:
    *names, result = others
    return write_timings(groups(names, list(map(int, rows.split(",")))), VOCABULARY, Path(result))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 3 and set(sys.argv[2:-1]) <= set(NAMES) else __doc__)
