"""The planner on long rows: segments, CP, and the memory of the heaviest step."""

import random
from dataclasses import replace

import pytest

from shardline.corpus.batches.order import regroup
from shardline.models.architecture import read_architecture
from shardline.parallel.pipeline.schedule import Pass, build_schedule
from shardline.planner.cost.estimate import Estimate
from shardline.planner.search.fastest import fastest_plans
from shardline.planner.spec.micro_batches import HeaviestStep
from shardline.planner.spec.workload import MediaLoad, TokenCounts, Workload

from support.planning import GB, MB, QWEN_7B, best, cluster_of, fixing, job, lora, qwen

LLAMA_3_8B = qwen(32, 4096, 14336, 32, 8)
SHAPE_7B = {
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}


def test_one_row_goes_in_segments_so_that_a_second_node_helps():
    workload = job(rows=1, length=32768, tuning=lora(QWEN_7B))
    one, two, whole = (
        best(workload, cluster_of(nodes, 1, 300 * MB), **keys)
        for nodes, keys in ((1, {}), (2, {}), (2, {"token_pipelining": False}))
    )
    assert (one.plan.token_pipelining, two.plan.token_pipelining) == (False, True)
    assert two.step_seconds < one.step_seconds / 1.6 < whole.step_seconds
    assert two.sent_bytes == pytest.approx(
        Estimate.of(workload, two.candidate.cluster, replace(two.plan, token_pipelining=False)).sent_bytes
    )


def test_short_rows_and_cards_without_flash_attention_stay_whole():
    assert not best(job(rows=2, length=512), cluster_of(4, 1, 300 * MB)).plan.token_pipelining
    in_fp32 = job(rows=1, length=8192, value_bytes=4, tuning=lora(QWEN_7B))
    assert not best(in_fp32, cluster_of(4, 1, 300 * MB, value_bytes=4)).plan.token_pipelining


def test_cards_without_nvlink_share_a_long_row_by_cp_and_inside_their_node():
    workload = job(LLAMA_3_8B, rows=16, length=131072, tuning=lora(LLAMA_3_8B))
    cluster = cluster_of(2, 8, 3 * GB, "RTX4090")
    ranking = fastest_plans(workload, cluster, fixing(), 5)
    assert ranking[0].plan.layout.cp > 1
    assert ranking[0].step_seconds < 0.8 * best(workload, cluster, cp=1, token_pipelining=False).step_seconds
    assert not any("CP" in estimate.candidate.routes.crossing for estimate in ranking)


def test_cp_sends_the_bytes_of_the_literature():
    """Each layer sends 8 s (q + v) (n - 1) / n^2 in bf16, and TP 16 s h (n - 1) / n."""
    workload, cluster = job(LLAMA_3_8B, 1, 32768, tuning=lora(LLAMA_3_8B)), cluster_of(8, 1)
    shared, split = (best(workload, cluster, pp=1, **keys) for keys in ({"tp": 1, "cp": 8}, {"tp": 8}))
    adapter = shared.candidate.model.size(shared.stages[0]).trained * 6 * 7 / 8
    assert shared.sent_bytes - adapter == pytest.approx(32 * 8 * 32768 * (4096 + 1024) * 7 / 64)
    assert split.sent_bytes > 12 * (shared.sent_bytes - adapter)


def test_cp_shards_the_optimizers_state_as_dp_does():
    workload, cluster = job(rows=4, length=64), cluster_of(1, 4)
    by_cp, by_dp, neither = (
        best(workload, cluster, tp=1, pp=1, cp=4),
        best(workload, cluster, tp=1, pp=1, cp=1),
        18 * 7.6e9,
    )
    assert by_cp.peak_bytes == pytest.approx(by_dp.peak_bytes, rel=0.02)
    assert by_cp.peak_bytes[0] < 0.6 * neither


def test_a_rare_long_row_does_not_make_every_stage_recompute():
    step = [TokenCounts.of_sequences(2048)] * 31 + [TokenCounts.of_sequences(4096)]
    assumed, cluster = Workload(QWEN_7B, step, 32768), cluster_of(4, 1)
    keys = {"tp": 1, "pp": 4, "token_pipelining": False, "micro_batch_tokens": 4096}
    before, after = (
        best(each, cluster, **keys) for each in (assumed, replace(assumed, heaviest=[32768, *[4096] * 31]))
    )
    assert sum(after.plan.recompute_by_stage) < sum(before.plan.recompute_by_stage)
    assert after.step_seconds < before.step_seconds


def held_by_the_engine(workload, lengths, dp, limit, cuts, in_flight):
    """The most tokens that the first stage of any replica holds, those of their cut rows, and the largest pass."""
    most = [0, 0, 0]
    for share in regroup(lengths, workload.flops.of_length, dp, limit):
        totals = [sum(lengths[index] for index in group) for group in share]
        rows = [workload.flops.segment_lengths(total, limit) if cuts and total > limit else [total] for total in totals]
        passes, held = [(tokens, number) for number, row in enumerate(rows) for tokens in row], set()
        for kind, index in build_schedule(list(map(len, rows)), [0] * (in_flight - 1), [0] * in_flight)[0]:
            (held.add if kind is Pass.FORWARD else held.remove)(index)
            cut = sum(totals[number] for number in {passes[at][1] for at in held} if rows[number][1:])
            most = list(map(max, most, (sum(passes[at][0] for at in held), cut, passes[index][0])))
    return most


@pytest.mark.parametrize("cuts", [False, True])
def test_for_equal_rows_the_heaviest_step_is_the_engines(cuts):
    chance = random.Random(0)
    for _ in range(200):
        count, length, dp = chance.randint(1, 12), chance.randint(3000, 60000), chance.randint(1, 4)
        workload, limit, in_flight = job(rows=count, length=length), chance.randint(2000, length), chance.randint(1, 9)
        heaviest = HeaviestStep(workload, dp, limit, cuts)
        tokens, cut_rows, largest = held_by_the_engine(workload, [length] * count, dp, limit, cuts, in_flight)
        assert heaviest.held(in_flight)[1:] == (tokens, cut_rows)
        assert largest <= heaviest.tokens <= 1.07 * largest


@pytest.mark.parametrize("cuts", [False, True])
def test_no_step_holds_more_than_the_heaviest(cuts):
    chance, shares = random.Random(1), []
    for _ in range(300):
        count, spread = chance.randint(1, 24), chance.choice([0.2, 1])
        steps = [[min(60000, 1 + int(6000 * chance.lognormvariate(0, spread))) for _ in range(count)] for _ in range(6)]
        bound = list(map(max, zip(*(sorted(step, reverse=True) for step in steps), strict=True)))
        workload = Workload(QWEN_7B, [TokenCounts.of_sequences(1)] * count, bound[0], heaviest=bound)
        case = (chance.randint(1, 4), chance.randint(2000, 16000), cuts)
        heaviest, in_flight = HeaviestStep(workload, *case), chance.randint(1, 9)
        tokens, cut_rows, largest = map(
            max, zip(*(held_by_the_engine(workload, step, *case, in_flight) for step in steps), strict=True)
        )
        assert tokens <= heaviest.held(in_flight).tokens
        assert cut_rows <= heaviest.held(in_flight).cut_rows
        assert largest <= heaviest.tokens
        shares.append(tokens / heaviest.held(in_flight).tokens)
    assert sum(shares) / len(shares) > 0.8


def test_a_tower_that_trains_keeps_a_large_image_for_each_segment_that_has_a_part_of_it():
    model = read_architecture({"model_type": "qwen2_vl"} | SHAPE_7B, "config.json")
    keys = {"tp": 1, "pp": 4, "token_pipelining": True, "micro_batch_tokens": 2048}
    small, large = (job(model, 1, 16384, media=MediaLoad(1, frame, frame)) for frame in (64, 16384))
    planned = best(small, cluster_of(4, 1, gpu="H200"), **keys)
    more = Estimate.of(large, planned.candidate.cluster, planned.plan).peak_bytes[0] - planned.peak_bytes[0]
    assert more > (planned.candidate.typical.passes - 1) * 16384 * large.flops.tower.saved * 2 > 0
