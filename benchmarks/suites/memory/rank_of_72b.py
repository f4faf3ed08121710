"""Rehearses a rank of the first and of the last stage of `scripts/pretrain_72b.sh`, and checks their TFLOP/s.

python benchmarks rank_of_72b     needs `pip install -e .`

It times one step of 32 micro-batches of 4,096 tokens, with its update and without recomputation. Rank 0 has 20 layers,
and rank 24 has 19 and the head. The measured times include the local copies that replace TP's collectives, and the
predictions do not.
"""

import contextlib
import io
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from shardline.cli.main import main as shardline
from shardline.training import rehearsal

from harness.commands import ROOT
from harness.gpu_runs import describe_gpu, in_a_process
from harness.jobs import job
from harness.jobs.example_jobs import JOBS
from harness.node_runs import report_checks
from harness.step_profile import profiled

TARGET_TERAFLOPS = 500
MICRO_BATCHES = 32
STEPS_A_RANK = 3  # a rehearsal's: the heaviest, one to warm up, and the timed one
JOB = JOBS["pretrain_72b"]


def rehearse() -> tuple[Any, list[str]]:
    """The command's result, and for each rank the profile of a step after the timed one."""
    rehearsal.TIMED_MICRO_BATCHES = MICRO_BATCHES  # all of them, and not a few that stand for the rest
    step, calls, profiles = rehearsal.Rehearser._step, itertools.count(1), list[str]()

    def step_and_profile(*arguments: Any) -> Any:
        spans = step(*arguments)
        if next(calls) % STEPS_A_RANK == 0:
            with profiled(profiles):
                step(*arguments)
        return spans

    rehearsal.Rehearser._step = step_and_profile  # type: ignore[method-assign, assignment]
    keys = [f"global_batch_size={MICRO_BATCHES}", f"micro_batch_tokens={job.ROW_TOKENS}", "recompute_layers=0"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        Path(folder, "config.json").write_text(json.dumps(JOB.config))
        arguments = [str(ROOT / "examples" / "pretrain_72b.yaml"), *JOB.arguments.split(), *keys]
        shardline(["plan", *arguments, f"model_name_or_path={folder}", "--rehearse", "--json"])
    return json.loads(printed.getvalue()), profiles


def main() -> int:
    print(describe_gpu())
    (result, profiles), checks = in_a_process(rehearse), {}
    layout = result["layouts"][0]
    checks["nothing is recomputed"] = not any(layout["plan"]["cheap_recompute_by_stage"])
    print("| Rank | Layers | Seconds a step | Predicted | TFLOP/s | Peak GiB | Predicted |\n" + "|---" * 7 + "|")
    for rank in result["rehearsals"]:
        layers, has_head = layout["plan"]["layers_per_stage"][rank["stage"]], rank["stage"] == layout["pp"] - 1
        stage = JOB.config | {"num_hidden_layers": layers, "vocab_size": JOB.config["vocab_size"] * has_head}
        rate = MICRO_BATCHES * job.row_flops(stage, job.ROW_TOKENS) / layout["tp"] / rank["compute_seconds"] / 1e12
        seconds = f"{rank['compute_seconds']:.2f} | {rank['predicted_compute_seconds']:.2f}"
        memory = f"{rank['peak_gpu_bytes'] / 2**30:.1f} | {rank['predicted_peak_gpu_bytes'] / 2**30:.1f}"
        print(f"| {rank['rank']} | {layers} | {seconds} | {rate:.0f} | {memory} |")
        checks[f"rank {rank['rank']}: {rate:.0f} TFLOP/s, target {TARGET_TERAFLOPS}"] = rate >= TARGET_TERAFLOPS
    for rank, profile in zip(result["rehearsals"], profiles, strict=True):
        print(f"\nRank {rank['rank']}\n{profile}")
    return 0 if report_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
