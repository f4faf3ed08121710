"""Times full training in bf16 and in FP8 beside Megatron-Core with Transformer Engine, and profiles a step.

python benchmarks one_gpu [PART]... [--rows N...]     needs `pip install -e . megatron-core transformer-engine`

bf16, fp8       Shardline, as it plans the job
megatron        Megatron-Core in the settings that --recipes names, each with the micro-batches of --rows
matmul          one large matmul in bf16, as the card's ceiling

All train Llama-3-8B's shape with 8 layers on 16 rows of 4,096 random tokens a step, with fp32 master weights and
gradients, clipping and AdamW, and a head in bf16. Figures are medians of 4 steps after 2 warm-up steps, and memory is
torch's peak allocation. Shardline's times come from its log, so they include reading data and reporting.
Megatron-Core's batches are already on the GPU. It fuses norms, rotation, SwiGLU, the loss and the weights' gradients,
and casts its weights once a step. With `fp8_param` it keeps them in FP8, and fuses casts into SwiGLU too.
"""

import sys

import torch

from baselines.dense_peer import NAMES
from harness.contest import Contest, parser_of_parts
from harness.gpu_runs import describe_gpu, in_a_process
from harness.jobs import job
from harness.node_runs import report_checks

TARGET_IN_BF16, TARGET_IN_FP8 = 1.047, 1.05
FULL = {"stage": "pt", "finetuning_type": "full", "learning_rate": job.LEARNING_RATE}
OURS: dict[str, dict[str, object]] = {"bf16": {}, "fp8": {"fp8": True}}


def sustained_flops() -> float:
    """Of the MLP's first matmul in bf16, once the card has met its power limit."""
    from triton.testing import do_bench

    tokens, weights = (torch.randn(rows, 4096, device="cuda").bfloat16() for rows in (4096, 28672))
    milliseconds: float = do_bench(lambda: tokens @ weights.T, warmup=1500, rep=2000, return_mode="median")
    return 2 * len(tokens) * weights.numel() / milliseconds * 1000


def main() -> int:
    parser = parser_of_parts(__doc__, [*OURS, "megatron", "matmul"])
    parser.add_argument("--recipes", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rows", nargs="+", type=int, default=[2, 4], help="8 rows need more than 80 GB")
    options = parser.parse_args()
    print(describe_gpu(), flush=True)
    contest = Contest(job.CONFIG, job.ROW_TOKENS, job.row_flops(job.CONFIG, job.ROW_TOKENS))
    for part in (part for part in options.parts if part in OURS):
        contest.time_shardline(f"Shardline {part}", **FULL, **OURS[part])
    if "matmul" in options.parts:
        print(f"A sustained matmul in bf16: {in_a_process(sustained_flops) / 1e12:.0f} TFLOP/s", flush=True)
    if "megatron" in options.parts:
        contest.time_peer("dense_peer", ",".join(map(str, options.rows)), *options.recipes)
        contest.expect([f"Megatron-Core {name}" for name in options.recipes])
    contest.print_table()
    contest.compare("Shardline bf16", ["Megatron-Core bf16"], TARGET_IN_BF16)
    contest.compare("Shardline fp8", [f"Megatron-Core {name}" for name in NAMES if name != "bf16"], TARGET_IN_FP8)
    return 0 if report_checks(contest.checks) else 1


if __name__ == "__main__":
    sys.exit(main())
