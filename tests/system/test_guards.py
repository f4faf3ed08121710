"""A run that learns nothing says so, or stops."""

import json
import math
import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline.errors import UserError
from shardline.training.engine.engine import StepResult
from shardline.training.reporting.guards import FATAL_ZERO_STREAK, ZeroGradients

from support import faults
from support.jobs import logged, read_state, run_job, run_on_nodes
from support.shard_files import KINDS, assemble

FLAG = "guessing among"


@pytest.fixture
def job(long_job, tmp_path):
    return long_job | {"output_dir": tmp_path / "out", "logging_steps": 1, "warmup_steps": 0}


def test_a_first_loss_near_a_guess_is_flagged_until_the_model_has_learned(job, tmp_path):
    outcome = run_job((1, 2, 1), **job | {"max_steps": 40, "learning_rate": 1e-2})
    assert f"{FLAG} 259 tokens gives {math.log(259):.2f}" in outcome.outputs[0]
    trained = {"model_name_or_path": job["output_dir"], "output_dir": tmp_path / "again"}
    assert FLAG not in run_job(**job | trained).output
    assert FLAG not in run_job(**job | {"output_dir": tmp_path / "new"}, train_from_scratch=True).output


def test_steps_with_no_gradient_stop_the_run(job, tmp_path):
    """Weights of zeros are what a model becomes when it is saved from ZeRO-3 without being gathered."""
    file = shutil.copytree(job["model_name_or_path"], tmp_path / "model") / "model.safetensors"
    save_file({name: torch.zeros_like(value) for name, value in load_file(file).items()}, file)
    folders = [tmp_path / "node0", tmp_path / "node1"]
    outcome = run_on_nodes(folders, (1, 2, 1), **job | {"model_name_or_path": file.parent}, check=False)
    assert outcome.exit_codes == [1, 1]
    for output in outcome.outputs:
        assert "error on all ranks, in step 5: The gradient was 0 for 5 steps in a row" in output.splitlines()[-1]
    assert not (job["output_dir"] / "model.safetensors").exists()


def test_a_run_with_no_rate_above_0_says_so_and_replaces_no_model(job):
    job, out = job | {"max_steps": 1, "finetuning_type": "lora", "overwrite_output_dir": True}, job["output_dir"]
    assert "no step has a rate" not in run_job(**job | {"warmup_steps": 0}).output
    trained = (out / "adapter_model.safetensors").read_bytes()
    for keys in ({"warmup_steps": 1}, {"learning_rate": 0}):
        before, after = run_job(**job | keys).output.split("Saved the adapter")
        assert all("no step has a rate above 0, so nothing is learned" in part for part in (before, after))
    assert (out / "replaced-1" / "adapter_model.safetensors").read_bytes() == trained


def test_a_solved_task_and_a_broken_streak_do_not_stop_it():
    guard, dead, alive, solved = ZeroGradients(), *(StepResult(*each, 1, {}) for each in ((2, 0), (2, 1), (0, 0)))
    for result in [*[dead] * (FATAL_ZERO_STREAK - 1), alive, *[solved] * 20, *[dead] * (FATAL_ZERO_STREAK - 1)]:
        guard.check(result)
    with pytest.raises(UserError, match="nothing is learned"):
        guard.check(dead)


def spoil(value, gradients):
    gradients.first_copies[0].grad.view(-1)[0] = value


def spoil_from_now_on(gradients):
    finish_step = gradients.finish_step
    gradients.finish_step = lambda: (spoil(math.nan, gradients), finish_step())
    spoil(math.nan, gradients)


def state_in(checkpoint):
    return {(name, kind): value for kind in KINDS for name, value in assemble(checkpoint, kind=kind).items()}


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_by_all(job, tmp_path, value):
    job |= {"fp16": True, "save_steps": 1, "max_steps": 4}
    outcome = run_on_nodes([tmp_path], (2, 2, 1), partial(faults.in_step, 3, 3, partial(spoil, value)), **job)
    out = job["output_dir"]
    before, skipped, after = (state_in(out / f"checkpoint-{step}") for step in (2, 3, 4))
    assert len({kind for _, kind in before}) == 3
    torch.testing.assert_close(skipped, before, atol=0, rtol=0)
    assert not any(torch.equal(after[key], before[key]) for key in before)
    assert [entry.get("skipped_steps") for entry in read_state(out)["log_history"][:4]] == [None, None, 1, None]
    assert logged(out, "grad_norm")[2] is None
    assert re.search(r"Step 3/4 .* grad norm (inf|nan) .* SKIPPED", outcome.output)


def test_a_streak_on_one_rank_stops_all_and_keeps_the_last_sound_checkpoint(job, tmp_path):
    job |= {"save_steps": 1, "save_total_limit": 1, "max_steps": 20}
    folders, spoiled = [tmp_path / "node0", tmp_path / "node1"], partial(faults.in_step, 3, 1, spoil_from_now_on)
    outcome = run_on_nodes(folders, (1, 2, 1), spoiled, **job, check=False)
    assert outcome.exit_codes == [1, 1]
    assert all("in step 12: The gradient was not finite for 10 steps" in output for output in outcome.outputs)
    assert [path.name for path in job["output_dir"].glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_loss_that_is_not_a_number_is_never_shown_as_0(job, tmp_path):
    outcome = run_job(**job | {"learning_rate": 1e30, "max_steps": 4}, check=False)
    lines = [json.loads(line) for line in (job["output_dir"] / "trainer_log.jsonl").read_text().splitlines()]
    assert (lines[3]["loss"], lines[3]["grad_norm"], logged(job["output_dir"], "loss")[3]) == (None, None, None)
    assert "Step 4/4  loss nan  grad norm nan" in outcome.output


def test_lora_with_full_recomputation_changes_every_adapter_within_two_steps(job, tmp_path):
    job |= {"finetuning_type": "lora", "recompute_layers": 2, "max_steps": 2, "weight_decay": 0}
    run_job((2, 2, 1), **job)
    run_job(**job | {"learning_rate": 0, "output_dir": tmp_path / "first"})
    assert read_state(job["output_dir"])["plan"]["recompute_by_stage"] == [2, 2]
    trained, first = (load_file(out / "adapter_model.safetensors") for out in (job["output_dir"], tmp_path / "first"))
    assert len(trained) == 4 * 7 * 2
    assert not any(torch.equal(trained[name], first[name]) for name in first)


@pytest.mark.parametrize(("layers", "trained"), [(1, "3"), (-1, "0")])
def test_a_stage_with_nothing_to_train_does_not_hang(job, layers, trained):
    run_job((1, 4, 1), **job, finetuning_type="freeze", freeze_trainable_layers=layers)
    before, after = (
        load_file(folder / "model.safetensors") for folder in (job["model_name_or_path"], job["output_dir"])
    )
    assert {name.split(".")[2] for name in before if not torch.equal(before[name], after[name])} == {trained}
