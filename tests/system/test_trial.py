"""The heaviest micro-batches of the data run first."""

import itertools
import random

import numpy as np
import pytest
import torch

from shardline.cli.main import main
from shardline.corpus.batches import order as order_module
from shardline.corpus.batches.heaviest import heaviest_step
from shardline.corpus.batches.order import BatchOrder
from shardline.corpus.prepare import prepare_corpus
from shardline.models.decoder import DecoderPass
from shardline.parallel.shards import Parameter
from shardline.parallel.tensor.vocabulary import VocabularyHead
from shardline.training.startup import first_weights, trial

from support.corpus import corpus_settings
from support.engine import random_steps
from support.jobs import REFERENCE, files_in, job_arguments, logged, write_examples, write_rows
from support.plain import VOCABULARY
from support.ranks import run_ranks

pytestmark = pytest.mark.slow


def _with_little_memory(most_tokens, arguments):
    """Gives the tokens of this rank's micro-batches before the weights are loaded, and after."""
    seen, forward, load_base = [[]], DecoderPass.forward, first_weights.load_base

    def limited(current, activation):
        seen[-1].append(current._split.tokens)
        if seen[-1][-1] > most_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(current, activation)

    def load(*others):
        seen.append([])
        load_base(*others)

    def allocate_spoiled(parameter, *others):
        allocate(parameter, *others)
        parameter.data.fill_(torch.nan)  # as fresh memory may be

    allocate, Parameter.allocate = Parameter.allocate, allocate_spoiled
    trial.TIGHT_ON_THE_CPU, DecoderPass.forward, first_weights.load_base = 0, limited, load
    main(["train", *arguments])
    return seen


@pytest.fixture
def job(tiny_model, tmp_path):
    """Its longest row comes in step 3, and step 2 has the most tokens in flight."""
    lengths = [9, 8, 7, 6, 50, 49, 48, 5, 90, 3, 2, 1]
    rows = write_examples(tmp_path / "rows.jsonl", random_steps([lengths], VOCABULARY)[0])
    keys = {"global_batch_size": 4, "max_steps": 3, "disable_shuffling": True, "micro_batch_tokens": 20}
    return {"model_name_or_path": tiny_model("llama"), "dataset": rows, "output_dir": tmp_path / "out", **keys}


def test_a_long_row_of_a_late_step_fails_before_any_weight_is_loaded(job):
    outcome = run_ranks(2, _with_little_memory, 89, job_arguments((1, 2, 1), **job), check=False)
    assert all(outcome.exit_codes)
    assert "while trying the heaviest micro-batches: The GPU is out of memory. To fit, raise" in outcome.output


def test_it_tries_the_largest_micro_batch_and_the_fullest_pipeline(job):
    outcome = run_ranks(2, _with_little_memory, 90, job_arguments((1, 2, 1), pipeline_warmup=0, **job))
    assert outcome.values[0][0] == [90, 6, 50, 49, 48]
    assert "of 90 tokens, fits in memory" in outcome.output


def test_a_row_that_the_run_never_reaches_is_not_tried(job):
    ((tried, trained),) = run_ranks(1, _with_little_memory, 50, job_arguments(**job | {"max_steps": 2})).values
    assert max(tried) == max(trained) == 50


def test_a_longer_row_of_the_validation_data_is_tried(job, tmp_path):
    rows = write_examples(tmp_path / "validation.jsonl", random_steps([[5, 120, 7]], VOCABULARY)[0])
    arguments = job_arguments(eval_dataset=rows, do_eval=True, **job)
    assert "while trying the heaviest" in run_ranks(1, _with_little_memory, 100, arguments, check=False).output


@pytest.mark.parametrize(
    "keys",
    [
        {"finetuning_type": "full", "fp16": True, "offload_optimizer": True, "packing": True},
        {"stage": "dpo", "dataset": "pairs_alpaca", "val_size": 2, "do_eval": True},
        {"lora_dropout": 0.2, "offload_layers": 1, "pipeline_compression": "int8"},
    ],
    ids=["full", "dpo", "lora"],
)
def test_it_changes_no_bit_of_the_result(chat_job, tmp_path, keys):
    arguments = [
        job_arguments((1, 2, 2), output_dir=tmp_path / name, **chat_job | keys) for name in ("with", "without")
    ]
    assert run_ranks(4, _with_little_memory, 10**6, arguments[0]).values[0][0]
    assert "heaviest" not in run_ranks(4, main, ["train", *arguments[1]]).output
    assert logged(tmp_path / "with", "loss") == logged(tmp_path / "without", "loss")
    one, other = (
        [content for file, content in files_in(tmp_path / name).items() if file.endswith("model.safetensors")]
        for name in ("with", "without")
    )
    assert one
    assert sorted(one) == sorted(other)


class Lengths(list):
    """Items that are only their lengths."""

    rows = property(len)

    def __getitem__(self, index):
        return [super().__getitem__(index)]

    def longest_rows(self):
        return np.array(list(iter(self)))


def test_the_search_shuffles_no_epoch_more_than_twice():
    order_module._permutation.cache_clear()
    assert len(list(trial.heaviest_steps(Lengths(range(1, 201)), BatchOrder(200, 4, 0), range(150)))) == 150
    assert order_module._permutation.cache_info().misses <= 6


def _labels_at_the_head(arguments):
    counts, cross_entropy = [], VocabularyHead.cross_entropy

    def counting(head, share, targets, split):
        counts.append(len(targets.ids))
        return cross_entropy(head, share, targets, split)

    VocabularyHead.cross_entropy = counting
    _with_little_memory(10**6, arguments)
    return counts


def test_it_has_as_many_labels_as_any_micro_batch_and_no_more(job, tmp_path):
    rows = [
        {"input_ids": [5] * size, "labels": [-100] * (size - last) + [5] * last} for size, last in ((90, 2), (30, 9))
    ]
    job |= {"dataset": write_rows(tmp_path / "long.jsonl", rows), "global_batch_size": 1, "max_steps": 2}
    assert run_ranks(1, _labels_at_the_head, job_arguments(**job)).values == [[9, 2, 9]]


@pytest.mark.parametrize("seed", range(20))
def test_a_long_run_is_searched_from_its_heaviest_step(monkeypatch, seed):
    chance = random.Random(seed)
    lengths = np.array([chance.randint(1, 30) for _ in range(chance.randint(20, 60))])
    order = BatchOrder(len(lengths), chance.randint(1, 7), seed, chance.random() < 0.8, chance.randint(1, 4), seed % 2)
    steps = range(start := chance.randrange(40), start + chance.randint(1, 50))
    monkeypatch.setattr(trial, "MOST_ROWS", 1)
    (found,) = trial.heaviest_steps(Lengths(lengths), order, steps)
    every = [lengths[order.step_examples(step)] for step in steps]
    assert (max(found), sum(found)) == max((step.max(), step.sum()) for step in every)


@pytest.mark.parametrize(
    "keys",
    [
        {"dataset": ("alpaca",)},
        {"dataset": ("alpaca",), "packing": True, "cutoff_len": 400},
        {"dataset": ("pairs_alpaca",), "stage": "dpo"},
        {"dataset": ("text",), "stage": "pt", "cutoff_len": 64},
        {"dataset": ("text",), "stage": "pt", "cutoff_len": 64, "packing": False},
    ],
    ids=str,
)
def test_the_lengths_of_items_are_known_without_reading_them(keys):
    settings = corpus_settings(dataset_dir=str(REFERENCE / "data"), template="llama3", **keys)
    items = prepare_corpus(settings, REFERENCE / "models" / "llama", 10**6, lambda *_: None).train
    combine = sum if settings.stage == "dpo" else max
    assert items.longest_rows().tolist() == [combine(len(ids) for ids, *_ in item) for item in items]

    for order, steps in (
        (BatchOrder(len(items), 3, 1), 2),
        (BatchOrder(len(items), 4, 2, epoch_multiple=2), len(items)),
    ):
        by_step = [
            [row for index in order.step_examples(step) for row in _rows(items[index], settings)]
            for step in range(steps)
        ]
        columns = itertools.zip_longest(*(sorted(rows, reverse=True) for rows in by_step), fillvalue=0)
        assert heaviest_step(items, order, steps) == (list(map(max, columns)) if np.ptp(items.longest_rows()) else [])


def _rows(item, settings):
    lengths = [len(ids) for ids, *_ in item]
    return [sum(lengths)] if settings.stage == "dpo" else lengths
