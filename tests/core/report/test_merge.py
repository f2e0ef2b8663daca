"""Two reports of one run, from replicas or from before and after a collector's restart."""

import pytest

from rankmem_core.oom.breakdown import Settings
from rankmem_core.report.job import JobReport, ReportedAlert, ReportedGpu, ReportedOom, ReportedRank
from rankmem_core.report.merge import merge, outdated
from scenarios.replay import observations_of, replay
from support.reports import from_json

GIB = 1 << 30


def alerts(*spans, severity="warning"):
    fired = [ReportedAlert(name="OomRisk", severity=severity, fired_at=start, resolved_at=end) for start, end in spans]
    return JobReport(ranks=[], alerts=fired)


def ooms(*times, cause="capacity"):
    fatal = {"rank": 0, "step": 1, "outcome": "fatal", "fatal": True, "cause": cause}
    return JobReport(ranks=[], ooms=[ReportedOom(id=str(at), at=at, **fatal) for at in times])


@pytest.mark.parametrize(
    ("best", "other", "spans"),
    [
        (alerts((1, 5)), alerts((1.5, 5.5)), [(1, 5)]),  # a replica's is a moment behind
        (alerts((1, None)), alerts((1.5, None)), [(1, None)]),
        (alerts((1, 1)), alerts((1, 1)), [(1, 1)]),
        (alerts((8, None)), alerts((1, 5), (8.5, None)), [(1, 5), (8, None)]),  # one was away for the first
        (alerts((2, 5)), alerts((1, 3), severity="info"), [(1, 3), (2, 5)]),
        (alerts((1, None)), outdated(alerts((1, None)), 3), [(1, None)]),  # a checkpoint
        (alerts((1, None)), outdated(alerts((1, None)), 0.5), [(1, None)]),  # the node's clock is ahead
        (alerts((8, None)), outdated(alerts((1, None)), 3), [(1, 3), (8, None)]),  # a restart
    ],
)
def test_each_alert_comes_once(best, other, spans):
    once = merge(best, other)
    assert [(alert.fired_at, alert.resolved_at) for alert in once.alerts] == spans
    assert merge(once, other) == once


def test_ooms_keep_the_order_that_a_collector_gave_them_whatever_their_clocks_say():
    assert [oom.at for oom in merge(ooms(7, 5), ooms(1, 5, 9)).ooms] == [1, 7, 5, 9]


def test_an_oom_that_is_sent_again_after_a_restart_keeps_its_explanation():
    assert [oom.cause for oom in merge(ooms(1), ooms(1, cause="leak")).ooms] == ["leak"]


def test_a_collector_that_hears_only_a_rank_s_exit_keeps_its_figures_but_not_its_forecast():
    before = ReportedRank(0, gpus=[ReportedGpu()], headroom_bytes=GIB, eta_seconds=60, risk_severity="critical")
    settings = Settings(ddp=True)
    job = merge(JobReport(ranks=[ReportedRank(0)]), JobReport(ranks=[before], settings=settings))
    assert (job.ranks, job.settings) == ([ReportedRank(0, gpus=[ReportedGpu()], headroom_bytes=GIB)], settings)


@pytest.mark.parametrize("name", ["leak", "healthy_batch_size_finder"])
def test_a_report_that_is_merged_with_itself_is_unchanged(name):
    job = from_json(replay(observations_of(name), name).job)
    assert merge(job, job) == job
