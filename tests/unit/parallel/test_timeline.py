"""What a rank records of a step."""

import time
from itertools import pairwise

import pytest

from shardline.parallel.tensor import linear
from shardline.parallel.timeline import Activity
from shardline.training.objectives.next_token import NextTokenLoss

from support.engine import Setup, build_engine, random_steps
from support.plain import VOCABULARY
from support.ranks import run_ranks

PAUSE = 0.05


def _spans_of_a_step(folder, setup):
    engine, _ = build_engine(folder, setup, 40)
    objective = NextTokenLoss(random_steps([[40] * 4], VOCABULARY)[0])
    forward = linear.Linear.local_forward

    def slow_in_layer_0(layer, *others):
        time.sleep(PAUSE * ("layers.0.mlp.down" in layer.weight.pieces[0].name))
        return forward(layer, *others)

    linear.Linear.local_forward = slow_in_layer_0
    for _ in range(2):
        engine.update(engine.compute_gradients(objective), 1e-3, 1.0)
        engine.evaluate(objective)
    spans = engine.timeline.take()
    assert engine.timeline.take() == []
    return spans


def micro_batches(spans, kind):
    return [span.micro_batch for span in spans if span.kind is kind]


def test_spans_follow_the_schedule_without_gaps_and_leave_out_evaluation(tiny_model):
    first, last = run_ranks(2, _spans_of_a_step, tiny_model("llama"), Setup((1, 2, 1), defer=True)).values
    for spans in (first, last):
        assert (spans[0].kind, spans[0].start, spans[-1].kind) == (Activity.DATA, 0, Activity.UPDATE)
        assert all(one.start <= one.end == following.start for one, following in pairwise(spans))
        assert micro_batches(spans, Activity.FORWARD) == [0, 1, 2, 3]
    assert micro_batches(last, Activity.INPUT_GRADIENT) == micro_batches(last, Activity.WEIGHT_GRADIENT) == [0, 1, 2, 3]
    assert all(span.seconds >= PAUSE for span in first if span.kind is Activity.FORWARD)
    assert all(one.kind is Activity.PIPELINE_WAIT for one, two in pairwise(last) if two.kind is Activity.FORWARD)


@pytest.mark.parametrize(
    ("kind", "layout", "waits"),
    [
        ("llama", (1, 1, 1), []),
        ("llama", (1, 1, 2), [Activity.GRADIENT_SYNC]),
        ("llama", (1, 2, 1), [Activity.PIPELINE_WAIT]),
        ("qwen2-tied", (1, 2, 1), [Activity.PIPELINE_WAIT, Activity.GRADIENT_SYNC]),
    ],
    ids=str,
)
def test_a_rank_waits_only_for_what_its_layout_has(tiny_model, kind, layout, waits):
    setup = Setup(layout)
    for spans in run_ranks(setup.ranks, _spans_of_a_step, tiny_model(kind), setup).values:
        assert {span.kind for span in spans if not span.kind.is_compute} == {Activity.DATA, *waits}
