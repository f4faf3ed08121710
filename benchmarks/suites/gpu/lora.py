"""Times LoRA on Llama-3-8B's shape beside Unsloth, and profiles a step.

python benchmarks lora [PART]... [--rows N...]     needs `pip install -e . unsloth`, and torchao for Unsloth's FP8

rank8             Shardline, as it plans the job
rank16, rank64    the same with dropout of 0.05
fp8               rank 8, with the frozen weights' matmuls in FP8
small             rank 8 in micro-batches of one row
unsloth           Unsloth in the settings that --settings names, each with the micro-batches of --rows

A step is 16 rows of 1,024 random tokens, all labelled. Every linear module of the layers is adapted, and Unsloth
recomputes nothing. Figures are medians of 4 steps after 2 warm-up steps, and memory is torch's peak allocation.
"""

import sys

from baselines.lora_peer import SETTINGS
from harness.contest import Contest, parser_of_parts
from harness.gpu_runs import describe_gpu
from harness.jobs.lora_job import CONFIG, DROPOUT, KEYS, RANK_WITH_DROPOUT, ROW_TOKENS
from harness.node_runs import report_checks

TARGET_WITH_DROPOUT = 1.2
TARGET_OF_RANK_64 = 0.93
TARGET_IN_FP8 = 1.4
OURS: dict[str, dict[str, object]] = {
    "rank8": {},
    "rank16": {"lora_rank": RANK_WITH_DROPOUT, "lora_dropout": DROPOUT},
    "rank64": {"lora_rank": 64, "lora_dropout": DROPOUT},
    "fp8": {"fp8": True},
    "small": {"micro_batch_tokens": ROW_TOKENS},
}


def main() -> int:
    parser = parser_of_parts(__doc__, [*OURS, "unsloth"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--rows", nargs="+", type=int, default=[4, 8, 16])
    options = parser.parse_args()
    print(describe_gpu(), flush=True)
    contest = Contest(CONFIG, ROW_TOKENS)
    for part in (part for part in options.parts if part in OURS):
        contest.time_shardline(f"Shardline {part}", **(KEYS | OURS[part]))
    if "unsloth" in options.parts:
        contest.time_peer("lora_peer", ",".join(map(str, options.rows)), *options.settings)
        contest.expect([f"Unsloth {name}" for name in options.settings])
    contest.print_table()
    contest.compare("Shardline rank8", ["Unsloth rank8"])
    contest.compare("Shardline small", ["Shardline rank8"])
    contest.compare("Shardline fp8", ["Unsloth fp8"])
    contest.compare("Shardline rank16", ["Unsloth rank16"], TARGET_WITH_DROPOUT)
    contest.compare("Shardline rank64", ["Shardline rank8"], TARGET_OF_RANK_64)
    contest.compare("Shardline fp8", ["Unsloth rank8"], TARGET_IN_FP8)
    return 0 if report_checks(contest.checks) else 1


if __name__ == "__main__":
    sys.exit(main())
