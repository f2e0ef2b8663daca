import random

from hypothesis import given, settings
from hypothesis import strategies as st

from rankmem_collector.history.timeline import COLUMNS, MOST_POINTS, Series
from rankmem_core.report.job import ReportedTimeline
from support.reports import as_json, from_json

figures = st.tuples(*[st.none() | st.integers(0, 1 << 45)] * len(COLUMNS))
samples = st.lists(st.tuples(st.floats(-1e4, 2e9), figures), min_size=1, max_size=30)


def series_of(samples, limit=4):
    series = Series()
    for at, values in samples:
        series.add(at, values, limit)
    return series


@settings(max_examples=60)
@given(samples)
def test_each_point_is_the_worst_of_its_interval_even_when_the_clock_jumps(samples):
    series = as_json(series_of(samples).report(0))
    assert len(series["at"]) <= 4
    assert series["at"] == sorted({at - at % series["interval_seconds"] for at, _ in samples})
    for point, start in enumerate(series["at"]):
        inside = [values for at, values in samples if at - at % series["interval_seconds"] == start]
        for index, (name, fold) in enumerate(COLUMNS.items()):
            assert series[name][point] == fold(
                (each[index] for each in inside if each[index] is not None), default=None
            )


@settings(max_examples=40)
@given(samples, samples)
def test_series_join_in_any_order_and_more_than_once(some, others):
    a, b = series_of(some), Series.from_report(from_json(as_json(series_of(others).report(0)), ReportedTimeline))
    assert a.joined(b).report(0) == b.joined(a).report(0) == a.joined(b).joined(a).joined(b).report(0)


def test_a_month_keeps_its_one_spike_and_its_one_dip():
    chance, series = random.Random(1), Series()
    for number in range(20_000):
        low, peak = 10 if number == 777 else 100, 9000 if number == 12_345 else chance.randrange(200, 300)
        series.add(1.7e9 + number * 130, (number, low, peak, 9500, None, 10_000, 10_000 - peak))
    points = as_json(series.report(0))
    assert MOST_POINTS // 2 <= len(points["at"]) <= MOST_POINTS
    assert [each for each in points["recent_peak_bytes"] if each >= 300] == [9000]
    assert [each for each in points["allocated_low_bytes"] if each != 100] == [10]
    assert (min(points["headroom_bytes"]), points["steps"][-1], set(points["process_bytes"])) == (1000, 19_999, {None})
