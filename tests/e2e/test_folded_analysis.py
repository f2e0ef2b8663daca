"""Reports that an agent has folded, at the slowest pace, must not mislead the analysis."""

import pytest

from rankmem_collector.state.fleet import Fleet
from rankmem_core.alerts.thresholds import Thresholds
from rankmem_proto.v1.collector_pb2 import NodeReport, Pace
from support.folder import SLOWEST, Folder

MIB, GIB = 1 << 20, 1 << 30


class OneRank:
    def __init__(self, pace=SLOWEST):
        self.fleet = Fleet(Thresholds(), clock=lambda: 1000.0)
        self._folder = Folder(pace)

    def report(self, second, steps, *, peak, capacity=78 * GIB, **figures):
        report = NodeReport(node="n", sequence=second, monotonic_seconds=second, at=second)
        rank = report.ranks.add(identity={"process_id": "p", "job_id": "j"}, steps=steps)
        allocator = {
            "device_total_bytes": 80 * GIB,
            "reserved_bytes": peak,
            "peak_allocated_bytes": peak,
            "allocated_turnover_bytes": second * 200 * GIB,
            "allocations": second * 9000 + 1200,
            "frees": second * 9000,
        }
        rank.cards.add(gpu_uuid="g", capacity_bytes=capacity, allocator=allocator | figures)
        if folded := self._folder.add(report):
            self.fleet.ingest(folded)

    @property
    def job(self):
        return next(self.fleet.jobs())

    @property
    def gpu(self):
        return self.job.ranks.latest()[0].track.gpus["g"]


def slow_steps(step_seconds, seconds, growth_bytes=0, **fleet):
    """Joined in mid-job. Each step climbs from 30 GiB and comes down; it is sampled five times a second."""

    def level(at):
        share = at / step_seconds % 1
        return int(30 * GIB + swing_bytes * min(share / 0.4, (1 - share) / 0.6))

    rank = OneRank(**fleet)
    for second in range(1, seconds):
        steps = int(second / step_seconds)
        swing_bytes = 30 * GIB + steps * growth_bytes
        seen = [level(second - part / 5) for part in range(5)]
        figures = {"allocated_bytes": seen[0], "high_bytes": max(seen), "low": {"allocated_bytes": min(seen)}}
        if steps > int((second - 1) / step_seconds):
            figures["step_end"] = {"allocated_bytes": 30 * GIB}
        rank.report(second, 500 + steps, peak=30 * GIB + swing_bytes, **figures)
    return [alert.condition for alert in rank.job.alerts.history if alert.condition.severity != "info"]


@pytest.mark.parametrize("step_seconds", [2.8, 4.6, 6.9, 7.1, 13.7, 14.3, 27.5])
def test_a_pace_that_beats_against_slow_steps_shows_no_leak(step_seconds):
    assert slow_steps(step_seconds, 420) == []


def test_nor_does_a_slow_forward_pass_that_a_restarted_collector_sees_first():
    assert slow_steps(60, 200, pace=Pace()) == []


def test_a_peak_that_grows_over_slow_steps_is_still_warned_of():
    assert {(each.name, each.cause) for each in slow_steps(6.9, 420, 280 * MIB)} == {("OomRisk", "growth")}


def test_peaks_that_were_each_no_news_add_up():
    rank, peak, floor = OneRank(), 50 * GIB, {"allocated_bytes": 30 * GIB}
    for second in range(1, 300):
        news = {}
        if second % 28 == 7:
            news["new_peak_bytes"] = peak = peak + 300 * MIB
        rank.report(second, 3 * second, peak=peak, allocated_bytes=45 * GIB, low=floor, step_end=floor, **news)
    assert rank.gpu.headroom_bytes == 78 * GIB - peak


def test_a_neighbour_that_takes_the_last_room_is_news_under_a_generous_cap():
    rank = OneRank()
    for second in range(1, 11):
        capacity = 39 * GIB - second * 100 * MIB
        rank.report(second, second, peak=38 * GIB, capacity=capacity, cap_bytes=72 * GIB, allocated_bytes=38 * GIB)
    assert rank.gpu.headroom_bytes == 24 * MIB
