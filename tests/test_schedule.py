import random

import pytest

from shardline.parallel.schedule import Action, Kind, build_schedule, micro_batches_in_flight
from shardline.parallel.simulator import BrokenSchedule, StageTimes, simulate

UNIT = StageTimes(1, 1, 1)


def run(schedule, transfer=0.0, receives_ahead=4):
    return simulate(schedule, [UNIT] * len(schedule), [transfer] * (len(schedule) - 1), receives_ahead)


def written(*stages):
    return [[Action(Kind(word[0]), int(word[1:])) for word in stage.split()] for stage in stages]


def test_every_schedule_ends_with_all_work_done_within_its_memory():
    chance = random.Random(0)
    for _ in range(400):
        stages, count, warmup = chance.randint(1, 8), chance.randint(0, 24), chance.randint(0, 4)
        schedule = build_schedule(stages, count, warmup, defer_weight_gradients=chance.random() < 0.5)
        times = [StageTimes(*(chance.uniform(0.1, 3) for _ in range(3))) for _ in range(stages)]
        links = [chance.uniform(0, 5) for _ in range(stages - 1)]
        result = simulate(schedule, times, links, receives_ahead=chance.randint(0, 4))
        work = count * sum(stage.forward + stage.input_gradient + stage.weight_gradient for stage in times)
        assert result.busy_share * result.duration * stages == pytest.approx(work)
        assert max(result.most_held) == min(count, micro_batches_in_flight(0, stages, warmup))


@pytest.mark.parametrize(("stages", "count"), [(2, 4), (4, 8), (8, 24)])
def test_bubbles_are_those_of_the_literature(stages, count):
    """(p - 1)(F + B + W) for 1F1B, and (p - 1)(F + B - W) with deferred weight gradients (arXiv 2401.10241)."""
    assert run(build_schedule(stages, count, 0, False)).duration == 3 * count + 3 * (stages - 1)
    assert run(build_schedule(stages, count, 0, True)).duration == 3 * count + (stages - 1)


def test_a_deeper_warm_up_and_early_receives_hide_a_slow_link():
    shallow, deep = (build_schedule(2, 64, warmup, False) for warmup in (0, 2))
    assert run(shallow, transfer=2).busy_share < 0.65
    assert run(deep, transfer=2, receives_ahead=0).busy_share < 0.65
    assert run(deep, transfer=2).busy_share > 0.95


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
