"""The order of the streams, while new weights arrive behind the forward pass. Real NCCL ranks share one GPU."""

import math
from functools import partial

import pytest
import torch

from shardline.training.objectives.next_token import NextTokenLoss

from support import late_weights
from support.engine import Setup, build_engine, random_steps, trace_rank
from support.late_weights import after, check_late_weights_change_no_bit, gather_late, skip_waits_for
from support.plain import save_model
from support.ranks import run_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SHAPE = {"hidden_size": 512, "intermediate_size": 1408, "vocab_size": 4099, "head_dim": 128, "num_hidden_layers": 2}


def replicas(tp=1, **plan):
    return Setup((tp, 1, 2), micro_batch_tokens=64, dtype=torch.bfloat16, gpu=True, **plan)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "llama", deviation=0.03, **SHAPE)


@pytest.fixture(scope="module")
def steps():
    """In the second, a replica has no micro-batch. No id repeats in a row, as the embedding adds in any order."""
    drawn = random_steps([[48] * 4, [48], [48] * 4], SHAPE["vocab_size"])
    for ids, labels, _ in (example for step in drawn for example in step):
        ids[:] = (ids[0] + 83 * torch.arange(len(ids)).numpy()) % SHAPE["vocab_size"]
        labels[:] = ids
    return drawn


@pytest.mark.parametrize("setup", [replicas(tp=2), replicas(offload_optimizer=True)], ids=["tp", "offloaded"])
def test_late_weights_change_no_bit(model, steps, setup):
    check_late_weights_change_no_bit(model, steps, setup)


def test_a_missing_wait_would_show(model, steps):
    careless = [gather_late, partial(skip_waits_for, "")]
    first, second = run_ranks(2, after, careless, trace_rank, model, steps[:1] * 2, replicas()).values[0].losses
    assert math.isfinite(first)
    assert math.isnan(second)


def _whether_steps_end_before_their_gather(model, steps):
    gather_late()
    engine, _ = build_engine(model, replicas(), 48)
    late_weights.GPU_DELAY_CYCLES *= 5
    ended = []
    for examples in steps:
        engine.update(engine.compute_gradients(NextTokenLoss(examples)), 1e-3, 1.0)
        engine.timeline.take()
        ended.append(not engine._gather._queue._stream.query())
    engine.wait_for_weights()
    return ended, engine._gather._queue._stream.query()


def test_the_host_ends_a_step_without_waiting_for_its_gather(model, steps):
    """The first step loads kernels, which may wait for the whole device."""
    for (_, *later), drained in run_ranks(2, _whether_steps_end_before_their_gather, model, steps).values:
        assert later == [True, True]
        assert drained
