"""In fp32, every layout gives the losses, gradients and weights of plain transformers."""

import json
import shutil

import numpy as np
import pytest

from shardline.corpus.rows.example import Example

from support.engine import Setup, check_neighbours_are_unseen, random_steps, shardline_trace
from support.jobs import GOLDEN
from support.plain import VOCABULARY, assert_same_training, plain_trace, save_model

LENGTHS = [[17, 40, 5, 23, 31, 2, 12, 29], [33, 9, 21, 14, 27, 38, 6], [11, 25, 36, 8, 19, 30, 16, 3, 22]]


def check(folder, steps, setup):
    assert_same_training(shardline_trace(folder, steps, setup), plain_trace(folder, steps))


@pytest.mark.parametrize("layout", [(1, 1, 1), (2, 1, 1), (1, 3, 1), (1, 1, 2), (4, 2, 1), (2, 2, 2)], ids=str)
@pytest.mark.parametrize("kind", ["llama", "qwen2-tied", "qwen3", "qwen3_5"])
def test_every_family_in_every_layout(tiny_model, kind, layout):
    check(tiny_model(kind), random_steps(LENGTHS, VOCABULARY), Setup(layout))


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        ("llama-biases", Setup((1, 1, 1))),
        ("llama-biases", Setup((2, 1, 1))),
        ("llama-biases", Setup((4, 1, 1))),
        ("llama-biases", Setup((3, 1, 2), buffer_size=600)),
        ("llama-mha", Setup((1, 3, 1), defer=True)),
        ("llama-mha", Setup((2, 3, 1), warmup=2, recompute_layers=1)),
        ("llama", Setup((5, 1, 1), recompute_layers=4, buffer_size=600)),
        ("llama", Setup((1, 2, 3), defer=True, warmup=1, buffer_size=600)),
        ("qwen2-tied", Setup((1, 2, 2), buffer_size=600)),
        ("qwen2-tied", Setup((1, 1, 3), buffer_size=600)),
        ("qwen2-tied", Setup((4, 1, 2), buffer_size=600)),
        ("qwen2-tied", Setup((2, 2, 2), rank_order=(5, 0, 3, 6, 7, 2, 1, 4), buffer_size=600)),
        ("qwen2-tied", Setup((2, 2, 1), layers_per_stage=(4, 0), recompute_layers=4)),
        ("qwen2-window", Setup((2, 2, 1))),
        ("llama-biases", Setup((2, 1, 1), recompute_layers=1, cheap_layers=2)),
        ("qwen3", Setup((2, 2, 1), cheap_layers=(2, 1), defer=True)),
        ("qwen3", Setup((2, 2, 2), defer=True, recompute_layers=1, buffer_size=600)),
        ("llama-mha", Setup((1, 3, 1), recompute_layers=(1, 0, 0), warmup=(0, 2), defer=(0, 3, 1))),
        ("qwen2-tied", Setup((1, 2, 2), recompute_layers=(0, 1), warmup=(9,), defer=(9, 0), buffer_size=600)),
        ("llama", Setup((2, 3, 1), micro_batch_tokens=1, recompute_layers=(1, 0, 2), warmup=(3, 0), defer=(2, 1, 0))),
    ],
    ids=str,
)
def test_uneven_splits_and_every_part_of_a_plan(tiny_model, kind, setup):
    check(tiny_model(kind), random_steps(LENGTHS, VOCABULARY), setup)


def test_micro_batches_of_any_size_that_change_each_step(tiny_model):
    steps = random_steps([[7, 129, 1, 64], [64, 1, 3, 129, 7], [129, 2]], VOCABULARY)
    check(tiny_model("llama"), steps, Setup((2, 4, 1), micro_batch_tokens=1, warmup=1))


@pytest.mark.parametrize("setup", [Setup((1, 4, 1), defer=True), Setup((1, 1, 4)), Setup((1, 2, 3))], ids=str)
def test_fewer_examples_than_stages_or_replicas(tiny_model, setup):
    check(tiny_model("qwen2-tied"), random_steps([[30], [25, 40], [35]], VOCABULARY), setup)


@pytest.mark.parametrize(
    "setup",
    [Setup(micro_batch_tokens=1), Setup(micro_batch_tokens=1000), Setup((2, 2, 2), micro_batch_tokens=1)],
    ids=["apart", "together", "2x2x2"],
)
def test_grouping_does_not_weigh_short_answers_differently(tiny_model, setup):
    random = np.random.default_rng(1)

    def with_answer(length):
        ids = random.integers(VOCABULARY, size=10 + length, dtype=np.int32)
        return Example(ids, np.where(np.arange(len(ids)) < 10, -100, ids))

    check(tiny_model("llama"), [[with_answer(length) for length in (1, 5, 50, 200, 0)] for _ in range(3)], setup)


@pytest.mark.parametrize("kind", ["llama", "qwen2-window", "alibi", "qwen3_5"])
def test_an_example_does_not_see_its_neighbours(tiny_model, kind):
    folder, family = (GOLDEN / "baichuan2-13b", "baichuan2") if kind == "alibi" else (tiny_model(kind), None)
    check_neighbours_are_unseen(folder, [12, 30, 7], Setup(family=family))


def test_the_padding_row_gets_no_gradient_from_the_lookup(tiny_model):
    ids = np.array([7, 3, 3, 9, 3, 100, 8], dtype=np.int32)
    steps = [[Example(ids, ids)]]
    ours = shardline_trace(tiny_model("llama"), steps, Setup((2, 1, 1)))
    assert not ours.gradients[0]["model.embed_tokens.weight"][3].any()
    assert_same_training(ours, plain_trace(tiny_model("llama"), steps))


SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32},
}


@pytest.fixture(scope="module")
def short_context_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("rope"), "llama", head_dim=16, max_position_embeddings=32)


def with_rope(source, folder, **keys):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


@pytest.mark.parametrize("spelling", ["type", "rope_type", "rope_parameters"])
@pytest.mark.parametrize("kind", SCALINGS)
def test_rope_scaling_past_the_original_context(short_context_model, tmp_path, kind, spelling):
    if spelling == "rope_parameters":
        keys = {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **SCALINGS[kind]}}
    else:
        keys = {"rope_theta": 500.0, "rope_scaling": {spelling: kind, **SCALINGS[kind]} if SCALINGS[kind] else None}
    folder = with_rope(short_context_model, tmp_path / "model", **keys)
    # In rising order: for `dynamic`, transformers keeps the frequencies of the longest row so far.
    check(folder, random_steps([[20, 50, 100]], VOCABULARY), Setup(micro_batch_tokens=200))


@pytest.mark.parametrize(
    "options",
    [{"attention_factor": 1.3}, {"mscale": 2.0, "mscale_all_dim": 0.5}, {"beta_fast": 4, "truncate": False}],
    ids=str,
)
def test_the_options_of_yarn(short_context_model, tmp_path, options):
    scaling = {"rope_type": "yarn", "rope_theta": 500.0, **SCALINGS["yarn"], **options}
    folder = with_rope(short_context_model, tmp_path / "model", rope_parameters=scaling)
    check(folder, random_steps([[100]], VOCABULARY), Setup())
