"""The pace that a collector sets."""

import pytest

from rankmem_collector.ingest.pace import BUSY_SHARE, SLOWEST_QUIET_SECONDS, Pacer
from rankmem_proto.v1.collector_pb2 import Pace
from support.cluster import Cluster, rank


class Loaded:
    def __init__(self):
        self.now = 0.0
        self.pacer = Pacer(lambda: self.now)

    def work(self, seconds, share):
        for _ in range(100 * seconds):
            self.now += 0.01
            self.pacer.note_work(0.01 * share)


def test_the_pace_follows_the_fleet_and_a_small_one_reports_every_sample_however_busy():
    loaded = Loaded()
    assert [loaded.pacer.pace(ranks).quiet_seconds for ranks in (1000, 4000, 100_000)] == [0, 4, SLOWEST_QUIET_SECONDS]
    loaded.work(60, share=1)
    assert loaded.pacer.pace(1000) == Pace()


def test_a_burst_is_no_overload():
    loaded = Loaded()
    loaded.work(60, share=0.4)
    loaded.work(2, share=1)
    assert loaded.pacer.pace(30_000).news_seconds == 0


@pytest.mark.parametrize("cores_at_full_pace", [2, 5, 12])
def test_overload_slows_the_news_until_the_work_fits_and_no_longer_than_it_lasts(cores_at_full_pace):
    loaded, shares = Loaded(), []
    for _ in range(180):
        pace = loaded.pacer.pace(30_000)
        assert pace.quiet_seconds >= pace.news_seconds
        shares.append(min(1, cores_at_full_pace / max(1, pace.news_seconds)))
        loaded.work(1, shares[-1])
    assert sum(shares[60:]) / 120 == pytest.approx(BUSY_SHARE, abs=0.02)
    loaded.work(10, share=0.3)
    assert loaded.pacer.pace(30_000) == Pace(quiet_seconds=SLOWEST_QUIET_SECONDS)


def test_a_node_is_silent_only_once_its_report_is_overdue():
    cluster = Cluster()
    report = cluster.hear(rank(0, 10))
    report.sequence += 1
    cluster.fleet.ingest(report, quiet_seconds=14)
    cluster.wait(29)
    assert cluster.ranks("state") == [(0, "live")]
    cluster.wait(1)
    assert cluster.ranks("state") == [(0, "silent")]
