"""The forecast on families of jobs with random sizes and rhythms."""

import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankmem_core.alerts.risk import risks
from rankmem_core.alerts.thresholds import Thresholds
from rankmem_core.forecast.running_minimum import POINT_LIMIT, Moment, RunningMinimum
from rankmem_core.forecast.samples import AllocatorSample, GpuSample, Level
from support.synthetic import CAPACITY, GIB, GPU, MIB, Trainer, feed, loud, track, watch

SEEDS = range(25)


def summed(pieces):
    totals = [0, *itertools.accumulate(pieces)]
    return lambda step: totals[min(step, len(totals) - 1)] / totals[-1]


# How much of its final size a bounded growth has reached at each step, given how many steps it takes.
SHAPES = {
    "linear": lambda rng, steps: lambda step: min(1, step / steps),
    "levelling": lambda rng, steps: lambda step: 1 - math.exp(-4 * step / steps),
    "logarithmic": lambda rng, steps: lambda step: min(1, math.log1p(step) / math.log1p(steps)),
    "late": lambda rng, steps: lambda step: min(1, max(0, step - steps) / steps),
    "bursts": lambda rng, steps: lambda step: min(1, step // (steps // 7) / 7),
    "random sizes": lambda rng, steps: summed(rng.lognormvariate(0, 1) for _ in range(steps)),
    "random bursts": lambda rng, steps: summed(rng.expovariate(1) * (rng.random() < 30 / steps) for _ in range(steps)),
}


def rhythm(rng):
    step_seconds = rng.choice([0.02, 0.1, 0.2, 0.4])
    return step_seconds, int(rng.uniform(25, 60) / step_seconds), rng.uniform(1, 12) * GIB, rng.uniform(1, 12) * GIB


def loud_alerts_of_a_cache(shape, seed):
    rng = random.Random(seed)
    step_seconds, steps, floor, swing = rhythm(rng)
    cache, filled = rng.uniform(0.2, 0.47) * (CAPACITY - floor - swing), SHAPES[shape](rng, steps)
    trainer = Trainer(lambda step: floor + cache * filled(step), lambda step: swing, step_seconds)
    return loud(watch([trainer], 2.5 * steps * step_seconds))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_cache_that_stops_short_of_half_the_headroom_never_warns(shape):
    for seed in SEEDS:
        assert loud_alerts_of_a_cache(shape, seed) == [], seed


@pytest.mark.parametrize(("shape", "seed"), [("random sizes", 247), ("random bursts", 154), ("random bursts", 164)])
def test_a_lucky_run_of_larger_pieces_is_no_speed_up(shape, seed):
    assert loud_alerts_of_a_cache(shape, seed) == []


@pytest.mark.parametrize("curve", [lambda t: t**2, lambda t: t**3, lambda t: math.expm1(4 * t) / math.expm1(4)])
def test_a_leak_that_speeds_up_is_warned_of_long_before_half_the_room_is_gone(curve):
    trainer = Trainer(lambda step: 4 * GIB + 31 * GIB * curve(step / 400), lambda step: 4 * GIB)
    first = loud(watch([trainer], 60))[0]
    assert curve(first.fired_at / 40) < 0.4
    assert "ever faster" in first.first_summary


@pytest.mark.parametrize("resets_peak", [False, True])
@pytest.mark.parametrize("spread", [0.3, 0.8])
def test_random_lengths_are_no_trend_however_near_the_limit_their_records_come(spread, resets_peak):
    for seed in SEEDS:
        rng = random.Random(seed)
        step_seconds, _, floor, _ = rhythm(rng)
        lengths = [rng.lognormvariate(0, spread) for _ in range(int(100 / step_seconds) + 2)]
        unit = 0.97 * (CAPACITY - floor) / max(lengths)
        trainer = Trainer(lambda step: floor, lambda step: unit * lengths[step], step_seconds, resets_peak)  # noqa: B023
        assert loud(watch([trainer], 100)) == [], seed


def test_a_warm_up_is_not_added_to_the_cache_that_follows_it():
    for seed in SEEDS:
        rng = random.Random(seed)
        step_seconds, steps, floor, swing = rhythm(rng)
        warm_up = rng.uniform(0.2, 0.7) * (CAPACITY - floor - swing)
        cache, warm_steps = 0.42 * (CAPACITY - floor - swing - warm_up), rng.randint(3, 15)

        def level(step):
            return floor + warm_up * min(1, step / warm_steps) + cache * min(1, step / steps)  # noqa: B023

        assert loud(watch([Trainer(level, lambda step: swing, step_seconds)], 90)) == [], seed  # noqa: B023


def test_one_jump_on_top_of_a_trickle_is_no_trend():
    trainer = Trainer(lambda step: 4 * GIB + step * MIB // 4 + 22 * GIB * (step > 300), lambda step: 4 * GIB)
    assert loud(watch([trainer], 120)) == []


def test_a_buffer_that_has_been_flushed_once_may_fill_as_high_again():
    trainer = Trainer(lambda step: 2 * GIB + 28 * GIB * (step % 300) / 300, lambda step: 2 * GIB)
    alerts = watch([trainer], 300)
    assert max(alert.fired_at for alert in loud(alerts)) <= 30  # the first fill cannot be told from a leak


@pytest.mark.parametrize("shape", ["linear", "bursts", "random sizes", "late"])
def test_a_leak_is_warned_of_with_a_third_of_its_time_left(shape):
    for seed in SEEDS:
        rng = random.Random(seed)
        step_seconds, steps, floor, swing = rhythm(rng)
        room, filled = 1.01 * (CAPACITY - floor - swing), SHAPES[shape](rng, steps)
        trainer = Trainer(lambda step: floor + room * filled(step), lambda step: swing, step_seconds)  # noqa: B023
        first = loud(watch([trainer], 200))[0]
        assert first.condition.cause == "leak"
        assert trainer.died_at - first.fired_at >= steps * step_seconds / 3, seed


@pytest.mark.parametrize(("hours", "step_seconds", "every"), [(0.02, 0.1, 1), (1, 2, 1), (40, 30, 20)])
def test_the_eta_of_a_steady_leak_holds_at_every_time_scale(hours, step_seconds, every):
    life, flat = hours * 3600, hours * 1200
    trainer = Trainer(
        lambda step: 9 * GIB + 20 * GIB * max(0, step * step_seconds - flat) / life, lambda step: 10 * GIB, step_seconds
    )
    for sample in range(1, int((flat + 0.9 * life) / every)):
        trainer.advance(sample * every)
        if sample * every >= flat + life / 2 and sample % 10 == 0:
            (risk,) = risks(trainer.rank, Thresholds())
            assert risk.eta_seconds == pytest.approx(flat + life - sample * every, rel=0.1)


def test_a_fast_leak_is_seen_after_a_long_slow_one():
    def floor(step):
        return 4 * GIB + step * MIB // 10 + max(0, step - 20_000) * 200 * MIB

    trainer = Trainer(floor, lambda step: 4 * GIB, step_seconds=0.25)
    first = loud(watch([trainer], 6000))[0]
    assert trainer.died_at - first.fired_at >= 15


def test_with_more_than_a_day_left_it_is_info():
    trainer = Trainer(lambda step: 4 * GIB + 31 * GIB * step / 5000, lambda step: 4 * GIB, step_seconds=120)
    alerts = watch([trainer], 5000 * 120, every=120)
    assert [alert.condition.severity for alert in alerts] == ["info", "warning", "critical"]
    assert 5000 * 120 - alerts[1].fired_at == pytest.approx(86400, rel=0.06)


def test_a_shared_leak_is_one_alert_that_names_the_worst_rank_and_counts_the_rest():
    paces = [100, 100, 0, 130, 100, 0]
    trainers = [Trainer(lambda step, mib=mib: 4 * GIB + step * mib * MIB, lambda step: 4 * GIB) for mib in paces]
    alerts = [alert for alert in watch(trainers, 60) if alert.condition.name == "OomRisk"]
    assert [alert.condition.severity for alert in alerts] == ["info", "warning", "critical"]
    assert {alert.condition.rank for alert in alerts} == {3}
    assert "the memory kept between steps rises 130 MiB a step" in alerts[1].first_summary
    assert "3 of its 5 peers are rising too" in alerts[1].first_summary


@settings(max_examples=60)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=POINT_LIMIT))
def test_a_running_minimum_is_the_least_that_the_series_has_been_since(levels):
    minimum = RunningMinimum()
    for seconds, level in enumerate(levels):
        minimum.add(level, Moment(seconds))
    assert [minimum.least_since(at) for at in range(len(levels))] == [min(levels[at:]) for at in range(len(levels))]


def test_a_running_minimum_stays_small_and_never_overstates():
    minimum = RunningMinimum()
    for seconds in range(5000):
        minimum.add(seconds, Moment(seconds))
    assert len(minimum.points) <= POINT_LIMIT
    assert all(0.6 * (5000 - at) <= 5000 - minimum.least_since(at) <= 1.6 * (5000 - at) for at in range(0, 4990, 7))
    assert all(minimum.least_since(at) <= at for at in range(5000))


@pytest.mark.parametrize(("frees_per_kept", "warns"), [(0, False), (1, False), (2, False), (12, True)])
def test_with_no_steps_loading_is_told_from_leaking_by_what_it_frees(frees_per_kept, warns):
    rank = track(steps=0)
    for seconds in range(1, 120):  # two minutes, up to three quarters of the GPU
        held, kept = seconds * 256 * MIB, 5 * seconds
        counts = {"allocations": kept * (1 + frees_per_kept), "frees": kept * frees_per_kept}
        allocator = AllocatorSample(held, held, held, turnover_bytes=9 * held, low=Level(held), **counts)
        feed(rank, GpuSample(seconds, 0, allocator, total_bytes=GPU, capacity_bytes=CAPACITY))
    assert [risk.severity != "info" for risk in risks(rank, Thresholds())] == ([True] if warns else [])
