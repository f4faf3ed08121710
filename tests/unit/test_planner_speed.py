"""What the planner knows of FP8, padded rows and overlapped collectives."""

from dataclasses import replace

import pytest
import torch

from shardline.models.decoder import Recomputed
from shardline.models.layers.costs import size_of
from shardline.models.shards import fullest_shard
from shardline.models.tuning import FULL
from shardline.parallel.tensor.fp8 import Fp8Parameter
from shardline.planner.cost import timing
from shardline.planner.cost.estimate import Estimate
from shardline.planner.spec.workload import TokenCounts

from support.planning import QWEN_7B, best, cluster_of, job, lora, qwen

H100 = cluster_of(1, 8, gpu="H100")


@pytest.mark.parametrize("tuning", [FULL, lora(QWEN_7B)], ids=["full", "lora"])
def test_fp8_is_faster_but_not_twice(tuning):
    plain, fp8 = (best(job(rows=256, tuning=replace(tuning, fp8=on)), H100).step_seconds for on in (False, True))
    assert 1.2 < plain / fp8 < 1.7


@pytest.mark.parametrize("is_lora", [False, True])
def test_the_bytes_of_weights_in_fp8_are_those_that_are_held(is_lora):
    model = qwen(1, 256, 512, 4, 2, vocab_size=500)
    parameters = fullest_shard(model, 1, replace(lora(model) if is_lora else FULL, fp8=True)).parameters()
    held = {}
    for each in parameters:
        each.allocate(torch.bfloat16, torch.device("cpu"))
        casts = [each.cast.codes, each.transposed.codes] if isinstance(each, Fp8Parameter) else []
        held |= {tensor.data_ptr(): tensor.nbytes for tensor in (each.data, *casts)}
    assert size_of(parameters).weight_bytes(2) == sum(held.values())
    assert (sum(held.values()) == 2 * size_of(parameters).weights) == is_lora


@pytest.mark.parametrize(("gpu", "tp", "length", "chosen"), [("RTX4090", 4, 2048, True), ("H100", 4, 128, False)])
def test_tp_overlaps_where_collectives_outweigh_the_launches(gpu, tp, length, chosen):
    workload = job(rows=4, length=length, tuning=lora(QWEN_7B))
    assert best(workload, cluster_of(1, tp, gpu=gpu), tp=tp).plan.tp_comm_overlap == chosen


def test_long_rows_of_mixed_lengths_cost_little_more_than_equal_ones():
    equal = job(rows=8, length=16384)
    mixed = replace(equal, step=[*equal.step[1:], TokenCounts.of_sequences(16383)])
    plan = best(equal, H100).plan
    estimates = [Estimate.of(each, H100, plan) for each in (equal, mixed)]
    times = [sum(timing.stage_times(each.candidate, each.stages[0], Recomputed(), False)) for each in estimates]
    assert 1 < times[1] / times[0] < 1.07
