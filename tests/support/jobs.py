"""Runs whole jobs through the command's own entry point."""

import json
import os
from pathlib import Path

from shardline.cli.main import main

from .ranks import run_ranks

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "tests" / "reference"
# Files under their publishers' own terms, which the repository does not carry.
PUBLISHED = ROOT.parent / "shared" / "reference"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_examples(path, examples):
    return write_rows(path, ({"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in examples))


def job_arguments(layout=None, **keys):
    job = {"stage": "pt", "finetuning_type": "full", "logging_steps": 1, "use_cpu": True, **keys}
    if layout:
        job |= {"tensor_model_parallel_size": layout[0], "pipeline_model_parallel_size": layout[1]}
    return [f"{key}={value}" for key, value in job.items()]


def run_job(layout=(1, 1, 1), job_file=None, cwd=None, check=True, **keys):
    arguments = ["train", *([str(job_file)] if job_file else []), *job_arguments(layout, **keys)]
    return run_ranks(layout[0] * layout[1] * layout[2], main, arguments, cwd=cwd, check=check)


def read_state(output_dir):
    return json.loads(Path(output_dir, "trainer_state.json").read_text())


def logged(output_dir, key):
    return [entry[key] for entry in read_state(output_dir)["log_history"] if "loss" in entry]


def train_own_job(arguments_by_rank):
    main(["train", *arguments_by_rank[int(os.environ["RANK"])]])
