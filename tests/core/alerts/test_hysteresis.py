"""Hysteresis."""

from dataclasses import replace
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from rankmem_core.alerts.hysteresis import Condition, JobAlerts
from rankmem_core.alerts.thresholds import Thresholds

INFO = Condition("RankImbalance", "info", "uneven", rank=1)
WARNING = replace(INFO, severity="warning")


def history(each_second):
    alerts = JobAlerts(Thresholds())
    for seconds, condition in enumerate(each_second):
        alerts.update([condition] if condition else [], seconds, seconds)
    return [(each.condition.severity, each.condition.rank, each.fired_at, each.resolved_at) for each in alerts.history]


def test_one_odd_sample_fires_nothing():
    assert history([None, WARNING, WARNING, None] * 20) == []


def test_an_alert_rides_out_gaps_and_clears_once():
    assert history([INFO] * 5 + ([None] * 20 + [INFO]) * 3 + [None] * 40) == [("info", 1, 3, 98)]


def test_severity_goes_up_quickly_and_down_slowly():
    assert history([INFO] * 10 + [WARNING] * 10 + [INFO] * 40) == [
        ("info", 1, 3, 13),
        ("warning", 1, 13, 50),
        ("info", 1, 50, None),
    ]


def test_an_immediate_condition_fires_at_once_and_a_new_rank_is_a_new_entry():
    immediate = replace(WARNING, immediate=True)
    assert history([immediate] * 5 + [replace(immediate, rank=2)] * 5) == [
        ("warning", 1, 0, 8),
        ("warning", 2, 8, None),
    ]


@given(st.lists(st.tuples(st.sampled_from([None, INFO, WARNING]), st.integers(1, 12)), max_size=30))
def test_a_warning_never_flaps(runs):
    warnings = [
        entry for entry in history([each for each, length in runs for _ in range(length)]) if entry[0] == "warning"
    ]
    assert all(later[2] - earlier[2] >= Thresholds.clear_after_seconds for earlier, later in pairwise(warnings))
