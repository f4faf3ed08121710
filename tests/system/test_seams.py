"""A kind of layer, an objective and an optimizer each take one module of tests/toys, whose last line registers it."""

import functools
import importlib
import json
import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from shardline.cli.main import main

from support.baichuan import stored_tensors
from support.engine import random_steps
from support.jobs import change_config, job_arguments, logged, write_examples
from support.plain import VOCABULARY, load_model
from support.ranks import run_ranks

(EXAMPLES,) = random_steps([[17, 40, 9, 23, 33, 12, 21, 14]], VOCABULARY)
LAYER_TYPES = ["running_mean", "full_attention"] * 2
MEAN_WIDTH, TAIL_TOKENS, STEPS, STOP = 7, 5, 4, 2
RATES = {"layer": 1e-3, "objective": 1e-3, "optimizer": 0.1}
KEYS = {"layer": {}, "objective": {"stage": "tail", "tail_tokens": TAIL_TOKENS}, "optimizer": {"optim": "momentum"}}
each_toy = pytest.mark.parametrize("toy", list(KEYS))


class PlainRunningMean(torch.nn.Module):
    """In the place of transformers' attention."""

    def __init__(self, hidden):
        super().__init__()
        self.in_proj = torch.nn.Linear(hidden, MEAN_WIDTH, bias=False)
        self.out_proj = torch.nn.Linear(MEAN_WIDTH, hidden, bias=False)
        self.scales, self.gain = (torch.nn.Parameter(torch.rand(size) + 0.5) for size in (MEAN_WIDTH, 1))

    def forward(self, hidden_states, **unused):
        features = torch.tanh(self.in_proj(hidden_states) * self.scales)
        weights = F.normalize(torch.ones(features.shape[1], features.shape[1]).tril(), p=1)
        return self.out_proj(self.gain * (weights @ features)), None


def plain_model(folder, toy):
    model = load_model(folder)
    torch.manual_seed(0)
    for layer, kind in zip(model.model.layers, LAYER_TYPES, strict=True):
        if toy == "layer" and kind == "running_mean":
            layer.self_attn = PlainRunningMean(model.config.hidden_size)
    return model


def plain_training(model, toy):
    """Gives the losses."""
    matrices, vectors = ([each for each in model.parameters() if each.ndim == count] for count in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    kind = functools.partial(torch.optim.SGD, momentum=0.9) if toy == "optimizer" else torch.optim.AdamW
    optimizer, losses = kind(groups, lr=RATES[toy]), []
    for step in range(STEPS):
        logits, labels = [], []
        for example in EXAMPLES[step % 2 * 4 :][:4]:
            first = len(example.ids) - TAIL_TOKENS if toy == "objective" else 1
            logits.append(model(torch.tensor(example.ids).long()[None], use_cache=False).logits[0, first - 1 : -1])
            labels.append(torch.tensor(example.labels[first:]).long())
        loss = F.cross_entropy(torch.cat(logits), torch.cat(labels))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def _with_toy(toy, arguments):
    importlib.import_module(f"toys.{toy}")
    main(arguments)


def run(toy, layout, *command, check=True, **keys):
    arguments = [*(command or ["train"]), *job_arguments(layout, **keys)]
    return run_ranks(1 if command else int(np.prod(layout)), _with_toy, toy, arguments, check=check)


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory):
    @functools.cache
    def make(toy):
        folder = tmp_path_factory.mktemp(toy)
        model = shutil.copytree(tiny_model("llama"), folder / "model")
        if toy == "layer":
            save_file(plain_model(model, toy).state_dict(), model / "model.safetensors")
            change_config(model, layer_types=LAYER_TYPES, mean_width=MEAN_WIDTH)
        # A label on the first token would count in the divisor of `pt`.
        rows = [each._replace(labels=np.r_[-100, each.labels[1:]]) for each in EXAMPLES]
        return {
            "model_name_or_path": model,
            "dataset": write_examples(folder / "rows.jsonl", rows),
            **{"global_batch_size": 4, "disable_shuffling": True, "max_steps": STEPS, "save_steps": STOP},
            **{"learning_rate": RATES[toy], "lr_scheduler_type": "constant", "weight_decay": 0.1},
            **KEYS[toy],
        }

    return make


@pytest.fixture(scope="module")
def in_3d(job, tmp_path_factory):
    @functools.cache
    def train(toy):
        out = tmp_path_factory.mktemp("out")
        run(toy, (2, 2, 2), output_dir=out, micro_batch_tokens=48, recompute_layers=1, **job(toy))
        return out

    return train


def assert_same(ours, losses, weights):
    assert logged(ours, "loss") == pytest.approx(losses, abs=1e-5, rel=0)
    torch.testing.assert_close(stored_tensors(ours), weights, atol=2e-4, rtol=0)


@each_toy
def test_it_trains_in_three_dimensions_as_in_one_process_and_in_plain_torch(toy, job, in_3d, tiny_model, tmp_path):
    run(toy, (1, 1, 1), output_dir=tmp_path, **job(toy))
    assert_same(in_3d(toy), logged(tmp_path, "loss"), stored_tensors(tmp_path))
    model = plain_model(tiny_model("llama"), toy)
    assert_same(in_3d(toy), plain_training(model, toy), model.state_dict())


@each_toy
def test_it_resumes_in_another_layout(toy, job, in_3d, tmp_path):
    checkpoint = in_3d(toy) / f"checkpoint-{STOP}"
    keys = {"resume_from_checkpoint": checkpoint, "offload_optimizer": True}
    assert f"at step {STOP}" in run(toy, (3, 1, 1), output_dir=tmp_path, **keys, **job(toy)).output
    assert_same(tmp_path, logged(in_3d(toy), "loss"), stored_tensors(in_3d(toy)))


def predicted(toy, **keys):
    cluster = ["--nodes", "1", "--gpus-per-node", "1", "--gpu", "A10", "--json"]
    output = run(toy, (1, 1, 1), "plan", *cluster, **keys | {"use_cpu": False}).output
    return json.loads(output[output.index("{\n") :])["layouts"][0]


def test_the_planner_prices_the_layer(job, tmp_path):
    def peak_bytes(width, tokens):
        model = shutil.copytree(job("layer")["model_name_or_path"], tmp_path / f"{width}-{tokens}")
        change_config(model, mean_width=width)
        keys = {"model_name_or_path": model, "global_batch_size": 1, "cutoff_len": tokens}
        return predicted("layer", **keys)["peak_gpu_bytes"]

    # Each of its two layers keeps 3 values for each of a token's features, and one at a time has 2 more, in fp32.
    narrow, wide = (peak_bytes(width, 2048) - peak_bytes(width, 1024) for width in (10_000, 20_000))
    assert wide - narrow == (2 * 3 + 2) * 4 * 10_000 * 1024


def test_the_planner_prices_the_objective(job, tmp_path):
    model = shutil.copytree(job("objective")["model_name_or_path"], tmp_path / "model")
    change_config(model, vocab_size=2**22)  # so that the head takes most of the time
    keys = job("objective") | {"model_name_or_path": model}
    few, many = (predicted("objective", **keys | {"tail_tokens": count})["step_seconds"] for count in (2, 40))
    assert few < many


def test_the_planner_prices_the_optimizer(job):
    ours, adamw = (predicted("optimizer", **job("optimizer") | {"optim": name}) for name in ("momentum", "adamw_torch"))
    tensors = stored_tensors(job("optimizer")["model_name_or_path"])
    weights = sum(
        value.numel() for name, value in tensors.items() if name != "model.norm.weight"
    )  # it counts no last norm
    assert adamw["peak_gpu_bytes"] - ours["peak_gpu_bytes"] == 4 * weights
    assert ours["step_seconds"] < adamw["step_seconds"]


def test_lora_adapts_the_layers_own_projections(job, tmp_path):
    run("layer", (2, 1, 1), output_dir=tmp_path, **job("layer") | {"finetuning_type": "lora"})
    trained = {name for name, value in stored_tensors(tmp_path).items() if "lora_B" in name and value.any()}
    in_first_layer = {found[1] for name in trained if (found := re.search(r"layers\.0\.\w+\.(\w+)", name))}
    assert in_first_layer == {"in_proj", "out_proj", "gate_proj", "up_proj", "down_proj"}


def test_the_objectives_own_metric_is_logged(in_3d):
    targets = [int((example.labels[-TAIL_TOKENS:] != -100).sum()) for example in EXAMPLES]
    assert logged(in_3d("objective"), "tail/targets") == [sum(targets[:4]), sum(targets[4:])] * 2


def test_a_run_does_not_resume_with_another_optimizer(job, in_3d, tmp_path):
    keys = job("optimizer") | {"optim": "adamw_torch", "resume_from_checkpoint": in_3d("optimizer") / "checkpoint-2"}
    outcome = run("optimizer", (1, 1, 1), output_dir=tmp_path, check=False, **keys)
    assert outcome.exit_codes == [1]
    assert "holds the state of another optimizer. Set `optim` back" in outcome.output
