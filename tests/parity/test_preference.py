"""DPO and its relatives, against a plain loop on LLaMA-Factory's tokens."""

import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F

from support.baichuan import stored_tensors
from support.jobs import REFERENCE, command, logged, read_state, run_job
from support.plain import load_model

MODEL, BETA = REFERENCE / "models" / "qwen2", 0.3
PAIRS = json.loads((REFERENCE / "cases" / "dpo-lora" / "tokens.json").read_text())["train"]
JOB = {
    "model_name_or_path": MODEL,
    "stage": "dpo",
    "dataset": "pairs_alpaca",
    "dataset_dir": REFERENCE / "data",
    "template": "qwen",
    "cutoff_len": 224,
    "global_batch_size": 3,
    "disable_shuffling": True,
    "max_steps": 3,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "pref_beta": BETA,
    "save_strategy": "no",
}


def token_log_probabilities(model, pair, side):
    ids, labels = (torch.tensor(pair[f"{side}_{column}"]) for column in ("input_ids", "labels"))
    return -F.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="none")[labels[1:] != -100].double()


def plain_loss(model, reference, pair, pref_loss, dpo_label_smoothing=0, simpo_gamma=0.5, pref_ftx=0, **_):
    c, r = (token_log_probabilities(model, pair, side) for side in ("chosen", "rejected"))
    with torch.no_grad():
        c0, r0 = (token_log_probabilities(reference, pair, side) for side in ("chosen", "rejected"))
    summed, averaged = (f(c) - f(c0) - f(r) + f(r0) for f in (torch.sum, torch.mean))
    p, q = c.mean().exp(), r.mean().exp()
    losses = {
        "sigmoid": F.binary_cross_entropy_with_logits(BETA * summed, torch.tensor(1.0 - dpo_label_smoothing).double()),
        "hinge": torch.clamp(1 - BETA * summed, min=0),
        "ipo": (averaged - 0.5 / BETA) ** 2,
        "orpo": -c.mean() + BETA * torch.log(1 + q / (1 - q) / (p / (1 - p))),
        "simpo": torch.log(1 + torch.exp(simpo_gamma - BETA * (c.mean() - r.mean()))),
    }
    return losses[pref_loss] - pref_ftx * c.mean()


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        ((1, 1, 1), {"pref_loss": "sigmoid", "dpo_label_smoothing": 0.2, "pref_ftx": 0.5}),
        ((1, 1, 1), {"pref_loss": "hinge"}),
        ((1, 1, 1), {"pref_loss": "ipo"}),
        ((2, 1, 1), {"pref_loss": "orpo"}),
        ((1, 2, 1), {"pref_loss": "simpo", "simpo_gamma": 0.8}),
        ((1, 2, 1), {"pref_loss": "sigmoid", "token_pipelining": True, "micro_batch_tokens": 20}),
        ((1, 1, 1), {"pref_loss": "ipo", "context_parallel_size": 2}),
        (
            (2, 2, 1),
            {"pref_loss": "orpo", "token_pipelining": True, "micro_batch_tokens": 30, "context_parallel_size": 2},
        ),
    ],
    ids=lambda value: value["pref_loss"] if isinstance(value, dict) else None,
)
def test_every_loss(tmp_path, layout, keys):
    evaluation = {"eval_dataset": "pairs_alpaca", "do_eval": True, "max_samples": 9}
    run_job(layout, output_dir=tmp_path, **JOB, **evaluation, **keys)
    model, reference = load_model(MODEL), load_model(MODEL)
    optimizer, losses, norms = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), [], []
    for first in (0, 3, 6):
        loss = sum(plain_loss(model, reference, pair, **keys) for pair in PAIRS[first : first + 3]) / 3
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
    assert logged(tmp_path, "loss") == pytest.approx(losses, abs=1e-4)
    assert logged(tmp_path, "grad_norm") == pytest.approx(norms, rel=2e-4)
    with torch.no_grad():
        evaluated = sum(plain_loss(model, reference, pair, **keys) for pair in PAIRS[:9]).item() / 9
    assert json.loads((tmp_path / "eval_results.json").read_text())["eval_loss"] == pytest.approx(evaluated, abs=1e-4)


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        ((1, 1, 1), {"finetuning_type": "freeze", "fp16": True}),
        ((3, 1, 1), {"finetuning_type": "full", "bf16": True}),
        ((2, 2, 2), {"finetuning_type": "lora", "lora_dropout": 0.5, "recompute_layers": 1}),
    ],
    ids=str,
)
def test_the_first_loss_is_ln_2(tmp_path, layout, keys):
    run_job(layout, output_dir=tmp_path, check=False, **JOB | {"max_steps": 1}, **keys)  # fp16 may overflow
    assert logged(tmp_path, "loss") == pytest.approx([math.log(2)], abs=1e-12)
    assert logged(tmp_path, "rewards/accuracies") == [0]


def test_another_model_as_the_reference(tmp_path):
    run_job(output_dir=tmp_path / "tuned", **JOB)
    run_job((1, 2, 1), output_dir=tmp_path / "out", ref_model=MODEL, **JOB | {"model_name_or_path": tmp_path / "tuned"})
    model, reference = load_model(tmp_path / "tuned"), load_model(MODEL)
    expected = sum(plain_loss(model, reference, pair, "sigmoid") for pair in PAIRS[:3]).item() / 3
    assert abs(expected - math.log(2)) > 0.05
    assert logged(tmp_path / "out", "loss")[0] == pytest.approx(expected, abs=1e-4)


def test_the_reference_belongs_to_the_checkpoint(tmp_path):
    job = JOB | {
        "model_name_or_path": shutil.copytree(MODEL, tmp_path / "model"),
        "save_strategy": "steps",
        "save_steps": 2,
    }
    whole = run_job(output_dir=tmp_path / "whole", **job | {"max_steps": 4})
    assert "Reference 12 of 12 pairs" in whole.output

    # A run that is made longer computes only what it lacks, from the model and not from the checkpoint.
    run_job(output_dir=tmp_path / "longer", **job | {"max_steps": 2})
    assert "Reference 6 of 6 pairs" in run_job(output_dir=tmp_path / "longer", **job | {"max_steps": 4}).output

    # Values of two references are never mixed, whether the job names another or the weights are replaced.
    longest = job | {"output_dir": tmp_path / "longer", "resume_from_checkpoint": True, "check": False}
    assert "had other weights for it" in run_job(ref_model=tmp_path / "whole", **longest | {"max_steps": 4}).output
    shutil.copy(tmp_path / "whole" / "model.safetensors", tmp_path / "model")
    assert "had other weights for it" in run_job(**longest | {"max_steps": 5}).output

    shutil.rmtree(tmp_path / "model")
    checkpoint = tmp_path / "whole" / "checkpoint-2"
    rest = run_job(output_dir=tmp_path / "rest", resume_from_checkpoint=checkpoint, **job | {"max_steps": 4})
    assert "Reference" not in rest.output
    for other in (tmp_path / "longer", tmp_path / "rest"):
        torch.testing.assert_close(stored_tensors(other), stored_tensors(tmp_path / "whole"), atol=0, rtol=0)
        assert logged(other, "rewards/margins") == logged(tmp_path / "whole", "rewards/margins")
    assert read_state(tmp_path / "rest")["global_step"] == 4

    (checkpoint / "reference_logps.safetensors").unlink()
    command("merge", checkpoint, tmp_path / "merged")
    assert stored_tensors(tmp_path / "merged").keys() == stored_tensors(MODEL).keys()
