"""New weights arrive behind the next forward pass, and that changes no bit however late they are."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from shardline.cli.main import main
from shardline.models.decoder import DecoderPass
from shardline.parallel.timeline import Activity
from shardline.training.objectives.next_token import NextTokenLoss
from shardline.training.steps import Steps

from support.adapters import save_adapter
from support.baichuan import stored_tensors
from support.engine import Setup, build_engine, random_steps, trace_rank
from support.jobs import GOLDEN, job_arguments, logged, read_state
from support.late_weights import after, check_late_weights_change_no_bit, gather_at_once, gather_late, skip_waits_for
from support.plain import VOCABULARY
from support.ranks import run_ranks
from support.vision import opened

pytestmark = pytest.mark.slow

LENGTHS = [[17, 40, 5, 23, 31], [33], [11, 25, 36, 8, 19]]  # in the second step, a replica has no micro-batch
REPLICAS = Setup((1, 1, 2), buffer_size=600)  # hardly a bucket spans two blocks


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        ("llama-biases", REPLICAS),
        ("qwen2-tied", Setup((2, 2, 2), dtype=torch.bfloat16, recompute_layers=1, tp_comm_overlap=True)),
        ("qwen2-tied", Setup((1, 1, 4), nodes=(0, 0, 1, 1), offload_optimizer=True)),
        ("qwen3_next", replace(REPLICAS, aux=0.1)),
        ("llama", replace(REPLICAS, fp8=True)),
    ],
    ids=str,
)
def test_late_weights_change_no_bit(tiny_model, kind, setup):
    check_late_weights_change_no_bit(tiny_model(kind), random_steps(LENGTHS, VOCABULARY), setup)


def test_nor_with_a_normalised_head():
    setup = replace(REPLICAS, family="baichuan2")
    check_late_weights_change_no_bit(GOLDEN / "baichuan2-13b", random_steps(LENGTHS, 50), setup)


def test_nor_with_lora(tiny_model, tmp_path):
    adapter = save_adapter(tmp_path, tiny_model("llama"), r=4, target_modules=["q_proj", "down_proj"])
    steps = random_steps(LENGTHS, VOCABULARY)
    check_late_weights_change_no_bit(tiny_model("llama"), steps, replace(REPLICAS, adapter=adapter))


def test_nor_with_a_tower_that_trains(vision_model, vision_data):
    model = vision_model("qwen2_vl")
    found, corpus = opened(model, dataset=vision_data, freeze_vision_tower=False, freeze_multi_modal_projector=False)
    steps = [[corpus.train[index][0] for index in step] for step in ([0, 1, 2], [3, 4, 5])]
    setup = Setup((1, 1, 2), 200, trained=found.method.tuning.own_tensors, vision_processor=found.vision_processor)
    check_late_weights_change_no_bit(model, steps, setup)


@pytest.mark.parametrize("part", ["embed_tokens", "layers.2.post_attention", "model.norm"])
def test_a_missing_wait_would_show(tiny_model, part):
    arguments = (tiny_model("llama"), random_steps([LENGTHS[0]] * 2, VOCABULARY), REPLICAS)
    first, second = (
        run_ranks(2, after, [gather_late, partial(skip_waits_for, part)], trace_rank, *arguments).values[0].losses
    )
    assert math.isfinite(first)
    assert math.isnan(second)


def _watch_steps(folder, steps):
    """For each step: its spans, and how many buckets had not left after each of its passes' waits."""
    held, forward, seen = gather_late(), DecoderPass.forward, []

    def watched(decoder, activation):
        wait_for = decoder.wait_for
        decoder.wait_for = lambda parameters: wait_for(parameters) or seen[-1][1].append(len(held))
        return forward(decoder, activation)

    DecoderPass.forward = watched
    engine, _ = build_engine(folder, replace(REPLICAS, buffer_size=None), 40)
    for examples, skipped in steps:
        seen.append(([], []))
        result = engine.compute_gradients(NextTokenLoss(examples))
        engine.update(replace(result, grad_norm=math.inf) if skipped else result, 1e-3, 1.0)
        seen[-1][0].extend(span[:2] for span in engine.timeline.take())
    engine.wait_for_weights()
    return seen


def test_blocks_wait_one_by_one_which_counts_as_sync_and_not_after_a_skipped_step(tiny_model):
    steps = list(zip(random_steps([[40, 40]] * 3, VOCABULARY), (False, True, False), strict=True))
    first, (spans, left), third = run_ranks(2, _watch_steps, tiny_model("llama"), steps).values[0]
    assert len(set(left)) >= len(left) - 2
    assert left[-1] == 0
    passes = spans[spans.index((Activity.FORWARD, 0)) : spans.index((Activity.BACKWARD, 0))]
    assert passes == [(Activity.FORWARD, 0), (Activity.GRADIENT_SYNC, None)] * len(set(left)) + [(Activity.FORWARD, 0)]
    assert third == first
    assert first[0].count((Activity.FORWARD, 0)) == 1


def _train_late(arguments):
    """Gives how many buckets had not left at the end of each step, and of the run."""
    held, close_step, left = gather_late(), Steps._close_step, []

    def watched(*others):
        closed = close_step(*others)
        left.append(len(held))
        return closed

    Steps._close_step = watched
    main(arguments)
    return [*left, len(held)]


def _results(folder):
    evaluations = [entry["eval_loss"] for entry in read_state(folder)["log_history"] if "eval_loss" in entry]
    return logged(folder, "loss"), logged(folder, "sent_bytes"), evaluations


def test_a_job_evaluates_saves_resumes_and_exports_the_same(long_job, tmp_path):
    """In fp32, where the weights are the masters that are saved."""
    job = long_job | {"eval_dataset": long_job["dataset"], "eval_strategy": "steps", "eval_steps": 3, "save_steps": 4}

    def train(name, *function, **keys):
        arguments = ["train", *job_arguments((1, 1, 2), output_dir=tmp_path / name, **job | keys)]
        return run_ranks(2, *function, arguments, nodes=[0, 1]).values[0]

    train("at-once", after, [gather_at_once], main)
    *after_steps, at_the_end = train("late", _train_late)
    assert len(after_steps) == 8
    assert min(after_steps) == max(after_steps) > at_the_end == 0
    train("resumed", _train_late, resume_from_checkpoint=tmp_path / "late" / "checkpoint-4", save_strategy="no")
    for name in ("late", "resumed"):
        assert _results(tmp_path / name) == _results(tmp_path / "at-once")
        torch.testing.assert_close(*(stored_tensors(tmp_path / each) for each in (name, "at-once")), atol=0, rtol=0)
