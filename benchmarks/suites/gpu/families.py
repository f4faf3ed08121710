"""Times full training of each family's layers beside Llama's, on rows of equal and of mixed lengths.

python benchmarks families [MODEL]...     needs `pip install -e .`

The models are cut to four layers and a vocabulary of 1,024, so that the head hides nothing.

A step is 16 rows of 4,096 tokens, or 64 rows with log-uniform lengths from 64 to 4,096. Figures are medians of 6 steps
after 2 warm-up steps.
"""

import statistics
import sys

import numpy as np

from harness.gpu_runs import describe_gpu, time_training
from harness.jobs import job
from harness.jobs.example_jobs import shape
from harness.node_runs import report_checks

TARGET_SHARE = 0.9
LAYERS, VOCABULARY = 4, 1024
LLAMA = "Llama-3-8B"
MODELS = {
    LLAMA: shape("llama", LAYERS, 4096, 14336, VOCABULARY, num_key_value_heads=8),
    "Qwen2.5-7B": shape("qwen2", LAYERS, 3584, 18944, VOCABULARY, num_key_value_heads=4),
    "Qwen-14B": shape("qwen", LAYERS, 5120, 27392, VOCABULARY),
    "Baichuan2-13B": shape("baichuan", LAYERS, 5120, 13696, VOCABULARY, model_max_length=4096, z_loss_weight=0),
}
SHORTEST, MIXED_ROWS = 64, 64


def steps_of(kind: str) -> list[list[int]]:
    if kind == "equal":
        return [[job.ROW_TOKENS] * job.STEP_ROWS] * job.STEPS
    logarithms = np.random.default_rng(0).uniform(np.log(SHORTEST), np.log(job.ROW_TOKENS), (job.STEPS, MIXED_ROWS))
    return np.exp(logarithms).astype(int).tolist()  # type: ignore[no-any-return]


def teraflops(name: str, kind: str) -> float:
    config, steps = MODELS[name], steps_of(kind)
    keys = {"stage": "pt", "finetuning_type": "full", "learning_rate": job.LEARNING_RATE}
    keys |= {"model_family": "baichuan2"} if config["model_type"] == "baichuan" else {}
    timed = zip(steps, time_training(config, steps, **keys).seconds, strict=True)
    rates = [sum(job.row_flops(config, length) for length in step) / seconds for step, seconds in timed]
    return statistics.median(rates[job.WARM_UP_STEPS :]) / 1e12


def main(names: list[str]) -> int:
    if unknown := set(names) - set(MODELS):
        raise SystemExit(f"Unknown: {', '.join(unknown)}. The models are {', '.join(MODELS)}.")
    print(f"{describe_gpu()}, median of {job.TIMED_STEPS} steps")
    print("| Layers of | TFLOP/s, equal rows | Of Llama's | Mixed rows | Of Llama's |\n|---|---|---|---|---|")
    rates, checks = {}, {}
    for name in dict.fromkeys([LLAMA, *names]):
        cells = []
        for kind in ("equal", "mixed"):
            rates[name, kind] = teraflops(name, kind)
            share = rates[name, kind] / rates[LLAMA, kind]
            cells += [f"{rates[name, kind]:.0f}", f"{share:.1%}"]
            if name != LLAMA:
                checks[f"{name}, {kind} rows: {share:.1%} of Llama, target {TARGET_SHARE:.0%}"] = share >= TARGET_SHARE
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return 0 if report_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODELS)))
