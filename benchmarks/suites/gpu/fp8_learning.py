"""Trains a small real model in bf16 and in FP8, and compares what the two have learned.

python benchmarks fp8_learning MODEL DATA_FOLDER [--stages STAGE...] [--keys KEY=VALUE...]

MODEL is a folder such as SmolLM2-135M's, and DATA_FOLDER has LLaMA-Factory's demo files, and the German quotations
`zitate` from Debian's package fortunes-de.

sft      fine-tuning on glaive_toolcall_en_demo.json
pt_zh    further pre-training on alpaca_zh_demo.json as plain text, from which the model learns little
pt_de    the same on the quotations
dpo      DPO on dpo_en_demo.json

All weights train. Except for dpo, every fifth distinct row is held out, and transformers scores the start and both
exports on those in fp32. The jobs run at once, as so small a model waits for the host: their times mean nothing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardline.cli.arguments import read_job
from shardline.corpus.prepare import prepare_corpus
from shardline.corpus.rows.example import IGNORED_LABEL, Example, has_label
from shardline.training.job_keys import read_settings

from harness.node_runs import report_checks

LEAST_KEPT = 0.99
LARGEST_FIRST_MARGIN = 1e-3  # a run's margins reach about 1
HELD_OUT_EVERY = 5
CURVE_POINTS = 10
PRECISIONS = {"bf16": [], "fp8": ["fp8=true"]}
FILES = {
    "sft": "glaive_toolcall_en_demo.json",
    "pt_zh": "alpaca_zh_demo.json",
    "pt_de": "zitate",
    "dpo": "dpo_en_demo.json",
}
COMMON = {
    "finetuning_type": "full",
    "bf16": True,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.05,
    "micro_batch_tokens": 4096,
    "recompute_layers": 0,
    "logging_steps": 1,
    "save_strategy": "no",
}
# One to three epochs. More would overfit.
KEYS: dict[str, dict[str, object]] = {
    "sft": {"template": "default", "cutoff_len": 2048, "global_batch_size": 2, "max_steps": 300, "learning_rate": 5e-5},
    "pt_zh": {"cutoff_len": 256, "global_batch_size": 4, "max_steps": 300, "learning_rate": 3e-4},
    "pt_de": {"cutoff_len": 256, "global_batch_size": 8, "max_steps": 300, "learning_rate": 3e-4},
    "dpo": {"template": "default", "cutoff_len": 1024, "global_batch_size": 4, "max_steps": 150, "learning_rate": 1e-5},
}


def write_rows(stage: str, data: Path, folder: Path) -> None:
    """As train.json and held_out.json."""
    text = (data / FILES[stage]).read_text(encoding="utf-8")
    rows = (
        [{"text": quotation} for quotation in text.strip("%\n").split("\n%\n")]
        if stage == "pt_de"
        else json.loads(text)
    )
    if stage == "pt_zh":
        rows = [{"text": "\n".join(filter(None, (row["instruction"], row["input"], row["output"])))} for row in rows]
    rows = list({json.dumps(row): row for row in rows}.values())
    held_out = [] if stage == "dpo" else rows[::HELD_OUT_EVERY]
    folder.mkdir()
    (folder / "held_out.json").write_text(json.dumps(held_out))
    (folder / "train.json").write_text(json.dumps([row for row in rows if row not in held_out]))


def start_training(arguments: Sequence[str], output: Path, jobs: int) -> subprocess.Popen[bytes]:
    threads = max(1, (os.cpu_count() or 1) // jobs)
    own = {"NPROC_PER_NODE": "1", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads)}
    own["SHARDLINE_CACHE"] = str(output.with_suffix(".cache"))
    command = [sys.executable, "-m", "shardline", "train", *arguments, f"output_dir={output}"]
    with output.with_suffix(".log").open("w") as log:
        return subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=subprocess.STDOUT)


def held_out_examples(model: Path, arguments: Sequence[str], folder: Path) -> list[Example]:
    """Tokenised as the job's own rows are."""
    job = read_job([*arguments, f"dataset={folder / 'held_out.json'}", f"output_dir={folder}"])
    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    rows = prepare_corpus(read_settings(job)[0], model, vocabulary, lambda done, total: None).train
    return [example for index in range(len(rows)) for example in rows[index] if has_label(example)]


@torch.no_grad()
def summed_losses(folder: Path, examples: Sequence[Example]) -> Tensor:
    """Of each example, by transformers in fp32."""
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.to(device)
    rows = (
        [torch.tensor(part, dtype=torch.long, device=device)[None] for part in (each.ids, each.labels)]
        for each in examples
    )
    sums = [model(ids, labels=labels, num_items_in_batch=1, use_cache=False).loss for ids, labels in rows]
    return torch.stack(sums).double().cpu()


def logged_steps(output: Path) -> list[dict[str, Any]]:
    return list(json.loads((output / "trainer_state.json").read_text())["log_history"][:-1])


def print_curves(stage: str, logs: Mapping[str, Sequence[Mapping[str, Any]]], metrics: Sequence[str]) -> None:
    """Step 1, and then means over equal spans. Both runs take the same rows in each step."""
    count, columns = len(logs["bf16"]), [(metric, name) for metric in metrics for name in logs]
    width = max(1, count // CURVE_POINTS)
    print(f"\n| {stage}, steps | {' | '.join(map(', '.join, columns))} |\n" + "|---" * (len(columns) + 1) + "|")
    for first, end in [(0, 1), *((first, min(first + width, count)) for first in range(0, count, width))]:
        means = (statistics.mean(step[metric] for step in logs[name][first:end]) for metric, name in columns)
        print(f"| {first + 1} to {end} | {' | '.join(f'{mean:.4f}' for mean in means)} |", flush=True)


def compare_falls(stage: str, folder: Path, examples: Sequence[Example], before: Tensor) -> dict[str, bool]:
    counts = torch.tensor([int((each.labels[1:] != IGNORED_LABEL).sum()) for each in examples])
    tokens = int(counts.sum())
    falls = {name: before - summed_losses(folder / name, examples) for name in PRECISIONS}
    falls["bf16 less fp8"] = falls["bf16"] - falls["fp8"]
    means = {name: float(fall.sum()) / tokens for name, fall in falls.items()}
    errors = {name: float((fall - means[name] * counts).norm()) / tokens for name, fall in falls.items()}
    print(f"\n{stage}: a held-out loss of {float(before.sum()) / tokens:.4f} at the start, on {tokens:,} tokens")
    print("| | Its fall | The standard error over rows |\n|---|---|---|")
    for name in falls:
        print(f"| {name} | {means[name]:.4f} | {errors[name]:.4f} |", flush=True)
    kept, doubt = means["fp8"] / means["bf16"], errors["bf16 less fp8"] / means["bf16"]
    check = f"{stage}: FP8 keeps {kept:.2%} of bf16's fall, give or take {doubt:.2%}, target {LEAST_KEPT:.0%}"
    return {check: means["bf16"] > 0 and kept >= LEAST_KEPT}


def compare_preferences(logs: Mapping[str, Sequence[Mapping[str, Any]]]) -> dict[str, bool]:
    print_curves("dpo", logs, ["loss", "rewards/margins"])
    margins = {name: steps[0]["rewards/margins"] for name, steps in logs.items()}
    return {
        f"dpo: {name}'s margin at step 1 is {margin:.3g}, target 0": abs(margin) <= LARGEST_FIRST_MARGIN
        for name, margin in margins.items()
    }


def fault_of(process: subprocess.Popen[bytes], output: Path) -> str | None:
    """Waits for the job."""
    if process.wait():
        return "\n".join(output.with_suffix(".log").read_text().splitlines()[-40:])
    return "It skipped steps as not finite." if any("skipped_steps" in step for step in logged_steps(output)) else None


def run(model: Path, data: Path, stages: Sequence[str], keys: Sequence[str], work: Path) -> dict[str, bool]:
    checks, arguments, processes, started = dict[str, bool](), {}, {}, time.perf_counter()
    with ExitStack() as stack:
        for stage in stages:
            write_rows(stage, data, work / stage)
            job = {
                "model_name_or_path": model,
                "stage": stage.partition("_")[0],
                "dataset": work / stage / "train.json",
            }
            arguments[stage] = [*(f"{key}={value}" for key, value in (job | COMMON | KEYS[stage]).items()), *keys]
            for name, own in PRECISIONS.items():
                process = start_training([*arguments[stage], *own], work / stage / name, len(PRECISIONS) * len(stages))
                processes[stage, name] = stack.enter_context(process)
                stack.callback(process.terminate)
        held_out = {each: held_out_examples(model, arguments[each], work / each) for each in stages if each != "dpo"}
        before = {stage: summed_losses(model, examples) for stage, examples in held_out.items()}
        for stage in stages:
            faults = {name: fault_of(processes[stage, name], work / stage / name) for name in PRECISIONS}
            print(f"\nThe jobs of {stage} have ended within {time.perf_counter() - started:.0f} s", flush=True)
            for name in filter(faults.get, faults):
                print(f"{stage} in {name} failed:\n{faults[name]}", flush=True)
                checks[f"{stage} in {name} trains"] = False
            if any(faults.values()):
                continue
            logs = {name: logged_steps(work / stage / name) for name in PRECISIONS}
            if stage == "dpo":
                checks |= compare_preferences(logs)
            else:
                print_curves(stage, logs, ["loss"])
                checks |= compare_falls(stage, work / stage, held_out[stage], before[stage])
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--stages", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--keys", nargs="+", default=[], metavar="KEY=VALUE", help="for every job, such as seed=1")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        os.environ["SHARDLINE_CACHE"] = str(Path(work, "cache"))
        return 0 if report_checks(run(options.model, options.data, options.stages, options.keys, Path(work))) else 1


if __name__ == "__main__":
    sys.exit(main())
