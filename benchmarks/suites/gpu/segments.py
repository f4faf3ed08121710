"""Times a long row in segments beside the whole row, and rehearses plans with segments and with CP.

python benchmarks segments [PART]...     needs a GPU with 80 GB and `pip install -e .`

row       `shardline train` on one row of 32,768 tokens a step, whole and in 8 segments. The models have 4 layers and
          a vocabulary of 8,192, so that the head hides nothing, and none is recomputed
72b       the first and last stage of examples/qwen2_5_72b_32k.yaml, planned for H100s, with whole rows and freely
context   LoRA on Qwen3-8B's shape with 8 rows of 131,072 tokens a step, as planned for 8 cards of 24 GB without NVLink
"""

import statistics
import sys
from typing import Any

from shardline.models.architecture import read_architecture
from shardline.models.flops import TrainingFlops
from shardline.models.tuning import FULL

from harness.contest import parser_of_parts
from harness.gpu_runs import describe_gpu, time_training
from harness.jobs import hybrid_job, job
from harness.jobs.example_jobs import plan, plan_example, shape
from harness.node_runs import report_checks
from suites.memory.rehearsals import HEADER, TARGET_MEMORY_ERROR, print_rehearsals

TARGET_TIME = 1.1  # over the whole row's, for Llama
ROW_TOKENS, SEGMENTS = 32768, 8
SMALL = {"num_hidden_layers": 4, "vocab_size": 8192, "max_position_embeddings": ROW_TOKENS}
MODELS = {"Llama-3-8B": job.CONFIG | SMALL, "Qwen3.5-9B": hybrid_job.CONFIG | SMALL}
QWEN3_8B = shape("qwen3", 36, 4096, 12288, 151936, num_key_value_heads=8, max_position_embeddings=131072)
LONG_LORA = "--gpus-per-node 8 --gpu RTX4090 stage=sft finetuning_type=lora bf16=true cutoff_len=131072"


def time_row(name: str, config: dict[str, Any], segments: int) -> tuple[float, float]:
    """Prints a row of the table. Gives a step's seconds, and the error of the planned memory."""
    first = TrainingFlops.of(read_architecture(config, name), FULL).first_segment(ROW_TOKENS, segments)
    keys = {"stage": "pt", "finetuning_type": "full", "cutoff_len": ROW_TOKENS, "mlp_chunk_tokens": 0}
    keys |= {"token_pipelining": segments > 1, "micro_batch_tokens": first}
    training = time_training(config, [[ROW_TOKENS]] * job.STEPS, **keys)
    arguments = ["--gpus-per-node", 1, "--gpu", "H100", "bf16=true", "global_batch_size=1"]
    (planned,) = plan(config, [*arguments, *(f"{key}={value}" for key, value in keys.items())])["layouts"]
    seconds = training.seconds[job.WARM_UP_STEPS :]
    times = (
        f"{statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f}) | {planned['step_seconds']:.3f}"
    )
    memory = f"{training.peak_bytes / 2**30:.1f} | {planned['peak_gpu_bytes'] / 2**30:.1f}"
    print(f"| {name} | {segments} | {times} | {memory} |", flush=True)
    return statistics.median(seconds), abs(planned["peak_gpu_bytes"] / training.peak_bytes - 1)


def memory_check(name: str, error: float) -> dict[str, bool]:
    return {f"{name}: memory within {error:.1%}, target {TARGET_MEMORY_ERROR:.0%}": error <= TARGET_MEMORY_ERROR}


def row() -> dict[str, bool]:
    print(f"\n| Layers of | Segments | s a step | Predicted | Peak GiB | Predicted |\n{'|---' * 6}|")
    checks: dict[str, bool] = {}
    for name, config in MODELS.items():
        (whole, _), (cut, error) = (time_row(name, config, segments) for segments in (1, SEGMENTS))
        checks |= memory_check(name, error)
        if name == "Llama-3-8B":
            checks[f"{name}: segments take {cut / whole:.3f} of the time, target {TARGET_TIME}"] = (
                cut / whole <= TARGET_TIME
            )
    return checks


def seventy_two() -> dict[str, bool]:
    print(f"\n{HEADER}")
    here, whole_rows = ("--gpu", "H100", "--rehearse"), ("token_pipelining=false", "context_parallel_size=1")
    _, before, _ = print_rehearsals("whole rows", plan_example("qwen2_5_72b_32k", *here, *whole_rows))
    _, after, error = print_rehearsals("as planned", plan_example("qwen2_5_72b_32k", *here))
    return {f"72B: {after:.1f} s a step, and {before:.1f} s with whole rows": after < before} | memory_check(
        "72B", error
    )


def context() -> dict[str, bool]:
    print(f"\n{HEADER}")
    result = plan(QWEN3_8B, [*LONG_LORA.split(), "global_batch_size=8", "--rehearse", "--rank", 0])
    layout, _, error = print_rehearsals("Qwen3-8B", result)
    return {f"Qwen3-8B: the plan is {layout}": layout.cp > 1} | memory_check("Qwen3-8B", error)


PARTS = {"row": row, "72b": seventy_two, "context": context}


def main() -> int:
    parts = parser_of_parts(__doc__, PARTS).parse_args().parts
    print(describe_gpu(), flush=True)
    return 0 if report_checks({text: met for part in parts for text, met in PARTS[part]().items()}) else 1


if __name__ == "__main__":
    sys.exit(main())
