"""Whole jobs whose rows go in segments, or are shared by CP ranks."""

import shutil

import pytest
import torch

from shardline.cli.main import main

from support.baichuan import stored_tensors
from support.engine import random_steps
from support.jobs import job_arguments, read_state, run_job, write_examples
from support.plain import VOCABULARY
from support.ranks import run_ranks

pytestmark = pytest.mark.slow

SPREAD = {"context_parallel_size": 2, "token_pipelining": True, "micro_batch_tokens": 30}


@pytest.fixture
def job(tiny_model, tmp_path):
    (examples,) = random_steps([[90, 7, 41, 120, 3, 66, 1, 80, 25, 100]], VOCABULARY)
    rows = write_examples(tmp_path / "rows.jsonl", examples)
    keys = {"global_batch_size": 2, "max_steps": 4, "learning_rate": 1e-3, "packing": False, "save_steps": 2}
    evaluation = {"val_size": 2, "eval_strategy": "steps", "eval_steps": 4}
    return {"model_name_or_path": tiny_model("qwen3_5"), "dataset": rows, **keys, **evaluation}


def assert_same_run(ours, plain):
    for key in ("loss", "grad_norm", "eval_loss"):
        found, expected = (
            [entry[key] for entry in read_state(each)["log_history"] if key in entry] for each in (ours, plain)
        )
        assert expected
        assert found == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(stored_tensors(ours), stored_tensors(plain), atol=2e-4, rtol=0)


def test_a_run_is_that_of_one_rank_and_resumes_in_either_layout(job, tmp_path):
    run_job(output_dir=tmp_path / "plain", **job)
    outcome = run_job((1, 2, 1), output_dir=tmp_path / "spread", **job, **SPREAD)
    assert "TP 1 x CP 2 x PP 2 x DP 1" in outcome.output
    assert "long rows in segments" in outcome.output
    assert_same_run(tmp_path / "spread", tmp_path / "plain")

    for name, source in (("same", "spread"), ("to-plain", "spread"), ("to-spread", "plain")):
        shutil.copytree(tmp_path / source / "checkpoint-2", tmp_path / name / "checkpoint-2")
        layout, keys = ((1, 1, 1), {}) if name == "to-plain" else ((1, 2, 1), SPREAD)
        outcome = run_job(layout, output_dir=tmp_path / name, **job, **keys)
        assert ("This is the checkpoint's plan" in outcome.output) == (name == "same")
        assert_same_run(tmp_path / name, tmp_path / "plain")
    torch.testing.assert_close(stored_tensors(tmp_path / "same"), stored_tensors(tmp_path / "spread"), atol=0, rtol=0)


def test_cp_ranks_share_the_optimizers_state(job, tmp_path):
    run_job(output_dir=tmp_path / "out", context_parallel_size=2, **job | {"max_steps": 2})
    sizes = [file.stat().st_size for file in (tmp_path / "out" / "checkpoint-2").rglob("*.safetensors")]
    whole = 12 * sum(value.numel() for value in stored_tensors(tmp_path / "out").values())
    assert max(sizes) < 0.6 * whole < sum(sizes) < 1.2 * whole


def test_a_job_that_gives_tp_and_pp_keeps_the_other_ranks_for_dp(job, tmp_path):
    run_job((1, 1, 2), output_dir=tmp_path / "out", **job | {"global_batch_size": 1, "max_steps": 1})
    assert {"cp": 1, "dp": 2}.items() <= read_state(tmp_path / "out")["plan"]["layout"].items()


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        (
            {"context_parallel_size": 6},
            "context_parallel_size is 6, but at TP 1 this model's heads split over at most 5",
        ),
        (
            {"context_parallel_size": 3, "tensor_model_parallel_size": 2},
            "at TP 2 this model's heads split over at most 2",
        ),
        ({"context_parallel_size": 4}, "context_parallel_size 4 x pipeline_model_parallel_size 1 must divide"),
    ],
)
def test_a_size_that_cannot_be_is_refused(job, keys, complaint):
    arguments = ["plan", "--gpus-per-node", "6", "--gpu", "H100", *job_arguments(**job, **keys)]
    assert complaint in run_ranks(1, main, arguments, check=False).output
