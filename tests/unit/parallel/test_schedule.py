import random

import pytest

from shardline.parallel.pipeline.schedule import Action, Pass, build_schedule, micro_batches_in_flight
from shardline.parallel.pipeline.simulator import BrokenSchedule, Hop, Load, StageTimes, simulate

UNIT = StageTimes(1, 1, 1)


def run(schedule, transfer=0.0, receives_ahead=4):
    return simulate(schedule, [UNIT] * len(schedule), [Hop(transfer)] * (len(schedule) - 1), receives_ahead)


def written(*stages):
    return [[Action(Pass(word[0]), int(word[1:])) for word in stage.split()] for stage in stages]


def test_every_schedule_ends_with_all_work_done_within_its_memory():
    chance = random.Random(0)
    for _ in range(400):
        stages, count = chance.randint(1, 8), chance.randint(0, 24)
        warmups = [chance.randint(0, 4) for _ in range(stages - 1)]
        lags = [chance.choice([0, chance.randint(1, 30)]) for _ in range(stages)]
        frozen = chance.choice([0, chance.randrange(stages)])
        times = [StageTimes(*(chance.uniform(0.1, 3) for _ in range(3))) for _ in range(stages)]
        hops = [Hop(chance.uniform(0, 5), chance.random(), chance.choice([None, (0, 1), (1, 0)])) for _ in warmups]
        loads = [Load(chance.uniform(0.1, 2), chance.uniform(0.1, 2)) for _ in range(count)]

        schedule = build_schedule([1] * count, warmups, lags, frozen)
        result = simulate(schedule, times, hops, chance.randint(0, 4), loads, frozen)

        one_micro_batch = sum(stage.forward for stage in times[:frozen]) + sum(map(sum, times[frozen:]))
        work = one_micro_batch * sum(load.work for load in loads)
        assert result.busy_share * result.duration * stages == pytest.approx(work)
        held = [min(count, ahead + lag) for ahead, lag in zip(micro_batches_in_flight(warmups), lags, strict=True)]
        assert result.most_held == [0] * frozen + held[frozen:]


def test_every_schedule_of_segments_ends_and_takes_them_back_last_to_first():
    chance = random.Random(1)
    for _ in range(400):
        stages, segments = (
            chance.randint(1, 8),
            [chance.choice([1, chance.randint(1, 12)]) for _ in range(chance.randint(1, 8))],
        )
        warmups = [chance.randint(0, 4) for _ in range(stages - 1)]
        lags = [chance.choice([0, chance.randint(1, 30)]) for _ in range(stages)]
        frozen = chance.choice([0, chance.randrange(stages)])
        times = [StageTimes(*(chance.uniform(0.1, 3) for _ in range(3))) for _ in range(stages)]
        hops = [Hop(chance.uniform(0, 5), chance.random(), chance.choice([None, (0, 1), (1, 0)])) for _ in warmups]
        loads = [
            Load(chance.uniform(0.1, 2), chance.uniform(0.1, 2), at > 0) for count in segments for at in range(count)
        ]

        result = simulate(
            build_schedule(segments, warmups, lags, frozen), times, hops, chance.randint(0, 4), loads, frozen
        )

        for held, ahead, lag in zip(result.most_held, micro_batches_in_flight(warmups), lags, strict=True):
            assert held <= max(segments) - 1 + ahead + lag


def test_a_stage_gets_ahead_only_as_far_as_the_rows_to_come_need():
    assert build_schedule([3, 2, 1], [0], [0, 0]) == written(
        "F0 F1 F2 F3 B2 B1 F4 B0 F5 B4 B3 B5", "F0 F1 F2 B2 B1 F3 B0 F4 B4 B3 F5 B5"
    )


@pytest.mark.parametrize("segments", [[8], [8] * 8, [9, 5, 5, 2, 1, 1, 1], [1, 6, 2, 6]], ids=str)
def test_segments_shrink_the_bubble_as_more_micro_batches_would(segments):
    assert run(build_schedule(segments, [0] * 7, [0] * 8)).duration == 3 * sum(segments) + 3 * 7


@pytest.mark.parametrize("actions", ["F0 F1 B0 B1", "F0 B0 F1 B1", "F1 F0 B1 B0"])
def test_the_simulator_finds_segments_out_of_order(actions):
    with pytest.raises(BrokenSchedule, match="out of order"):
        simulate(written(actions), [UNIT], [], 4, [Load(), Load(continues=True)])


def test_a_warm_up_deepens_only_the_stages_before_its_link():
    assert micro_batches_in_flight([0, 0, 0]) == [4, 3, 2, 1]
    assert micro_batches_in_flight([0, 2, 0]) == [6, 5, 2, 1]


def test_a_frozen_stage_runs_forward_and_a_lag_puts_off_weight_gradients():
    assert build_schedule([1] * 3, [0, 0], [0, 0, 1], frozen_stages=1) == written(
        "F0 F1 F2", "F0 F1 B0 F2 B1 B2", "F0 I0 F1 I1 W0 F2 I2 W1 W2"
    )


@pytest.mark.parametrize(("stages", "count"), [(2, 4), (4, 8), (8, 24)])
def test_bubbles_are_those_of_the_literature(stages, count):
    """(p - 1)(F + B + W) for 1F1B, and (p - 1)(F + B - W) with deferred weight gradients (arXiv 2401.10241)."""
    warmups = [0] * (stages - 1)
    assert run(build_schedule([1] * count, warmups, [0] * stages)).duration == 3 * count + 3 * (stages - 1)
    assert run(build_schedule([1] * count, warmups, range(stages))).duration == 3 * count + (stages - 1)


def test_a_deeper_warm_up_and_early_receives_hide_a_slow_link():
    shallow, deep = (build_schedule([1] * 64, [warmup], [0, 0]) for warmup in (0, 2))
    assert run(shallow, transfer=2).busy_share < 0.65
    assert run(deep, transfer=2, receives_ahead=0).busy_share < 0.65
    assert run(deep, transfer=2).busy_share > 0.95


def test_latency_and_a_micro_batchs_load_count_once_each_way():
    result = simulate(build_schedule([1], [0], [0, 0]), [UNIT] * 2, [Hop(10, latency=100)], 4, [Load(work=2, size=3)])
    assert result.duration == 2 * (2 * 3 + 3 * 10 + 100)


def test_all_that_leaves_a_node_takes_turns():
    """The middle one of three nodes sends activations one way and gradients the other."""
    schedule, instant = build_schedule([1] * 200, [4, 4], [0] * 3), [StageTimes(0, 0, 0)] * 3
    own_links = simulate(schedule, instant, [Hop(1), Hop(1)], 4)
    shared = simulate(schedule, instant, [Hop(1, nodes=(0, 1)), Hop(1, nodes=(1, 2))], 4)
    assert 200 < own_links.duration < 2 * 200 < shared.duration


@pytest.mark.parametrize(
    ("schedule", "complaint"),
    [
        (written("F0 B0 F1 B1", "F0 F1 B0 B1"), "deadlock"),
        (written("F0 F1 B0 B1", "F1 B1 F0 B0"), "would get micro-batch 0"),
        (written("F0 B0", "F0 I0"), "unfinished"),
        (written("F0 W0 I0"), "out of order"),
    ],
)
def test_the_simulator_finds_broken_schedules(schedule, complaint):
    with pytest.raises(BrokenSchedule, match=complaint):
        run(schedule)
