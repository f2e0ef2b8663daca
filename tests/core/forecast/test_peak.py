"""The recent peak, from a counter that is all-time and a sampler that misses it."""

from rankmem_core.forecast.peak import RecentPeak
from rankmem_core.forecast.samples import AllocatorSample, Level


def after(first, later, seconds=60):
    """One sample in the first step, then a step each second with a floor of 10 and 20 seen."""
    peak = RecentPeak()
    usual = {
        "allocated_bytes": 10,
        "reserved_bytes": 100,
        "peak_allocated_bytes": 90,
        "high_bytes": 20,
        "low": Level(10),
    }
    peak.add(0, 0, AllocatorSample(**{**usual, "new_peak_bytes": 90, **first}))
    for second in range(1, seconds):
        peak.add(second, second, AllocatorSample(**{**usual, **later(second)}))
    return peak.bytes


def test_a_peak_that_the_sampler_misses_is_taken_to_recur():
    assert after({}, lambda second: {"turnover_bytes": 200 * second}) == 90


def test_not_once_less_is_reserved():
    assert after({}, lambda second: {"reserved_bytes": 30}) == 30


def test_not_once_a_step_allocates_less_in_all():
    assert after({}, lambda second: {"turnover_bytes": 12 * second}) == 34


def test_not_once_the_floor_under_it_is_gone():
    assert after({"low": Level(75)}, lambda second: {}) == 25


def test_a_counter_that_other_code_resets_gives_the_highest_lately():
    assert after({}, lambda second: {"new_peak_bytes": 50 if second % 7 == 0 else 25}) == 50
