"""Who failed first, and who only died afterwards, on nodes whose clocks disagree."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.reports import job_report
from rankmem_core.alerts.thresholds import Thresholds
from rankmem_proto.v1 import collector_pb2
from rankmem_proto.v1.collector_pb2 import Exit, NodeReport, OomEvent, RankReport
from rankmem_proto.v1.rank_pb2 import Identity, Oom
from support.reports import as_json

SIGKILL, SIGTERM = -signal.SIGKILL, -signal.SIGTERM


class Job:
    """Rank N is on node N, whose wall and monotonic clocks are both off by its skew. Times are true seconds."""

    def __init__(self, skews):
        self._skews, self._now, self.attempt = skews, 0.0, 0
        self._fleet = Fleet(Thresholds(), clock=lambda: self._now)
        self.start(0)

    def start(self, seconds):
        self.attempt += 1
        for rank in range(len(self._skews)):
            self._report(rank, seconds)

    def oom(self, rank, seconds, delay=0.0, reported_after=0.02):
        oom = Oom(id=f"{rank}-{seconds}", at=self._wall(rank, seconds), device=0)
        event = OomEvent(oom=oom, outcome=collector_pb2.OUTCOME_FATAL)
        self._report(rank, seconds + reported_after, delay, ooms=[event])

    def end(self, rank, seconds, status, delay=0.0):
        oom = Oom(id=f"{rank}-{seconds}-killed", at=self._wall(rank, seconds))
        kill = OomEvent(oom=oom, outcome=collector_pb2.OUTCOME_FATAL, kill=collector_pb2.KILL_UNEXPLAINED)
        self._report(rank, seconds, delay, exit=Exit(status=status), ooms=[kill] if status == SIGKILL else [])

    def document(self):
        [job] = self._fleet.jobs()
        return as_json(job_report(job, self._fleet))

    def ooms(self, *keys):
        return [tuple(oom[key] for key in keys) for oom in self.document()["ooms"]]

    def _wall(self, rank, seconds):
        return 1e9 + seconds + self._skews[rank]

    def _report(self, rank, seconds, delay=0.0, **fields):
        self._now = max(self._now, seconds + delay)
        identity = Identity(process_id=f"{self.attempt}", job_id="job", rank=rank, world_size=len(self._skews))
        report = NodeReport(node=f"node-{rank}", agent_id=str(rank), at=self._wall(rank, seconds))
        report.monotonic_seconds = 1e6 + seconds - self._skews[rank]
        report.ranks.append(RankReport(identity=identity, steps=5, **fields))
        self._fleet.ingest(report)


@given(st.lists(st.floats(-86400, 86400), min_size=3, max_size=3), st.permutations(range(3)), st.floats(0, 20))
def test_the_first_rank_is_found_whatever_the_clocks_say_and_however_late_it_is_heard(skews, ranks, delay):
    first, second, bystander = ranks
    job = Job(skews)
    job.oom(second, 100.1)
    job.end(bystander, 101, SIGTERM)
    job.oom(first, 100.0, delay=1 + delay, reported_after=0.5)
    job.end(first, 130, 1)
    job.end(second, 130, 1)

    keys = ("rank", "first", "ran_out_afterwards", "died_afterwards")
    assert job.ooms(*keys) == [(first, True, [second], [bystander]), (second, False, [], [])]
    alert = job.document()["alerts"][-1]
    assert (alert["rank"], "1 more rank ran out after it" in alert["summary"]) == (first, True)


def test_ranks_that_had_finished_or_failed_before_did_not_die_of_it():
    job = Job([0] * 4)
    job.end(1, 50, 1)
    job.oom(0, 100)
    job.end(2, 101, 0)
    job.end(3, 102, None)
    assert job.ooms("rank", "died_afterwards") == [(0, [3])]


@pytest.mark.parametrize("status", [1, SIGTERM])
def test_a_sigkill_after_another_failure_is_the_launchers_even_if_it_is_heard_first(status):
    job = Job([500, -500])
    job.end(1, 130, SIGKILL)
    job.end(0, 100, status, delay=31)
    assert (job.ooms(), job.document()["alerts"]) == ([], [])


def test_of_many_sigkills_the_first_is_reported_and_no_one_is_paged():
    job = Job([0, 70, -70])
    job.end(2, 100, SIGKILL)
    job.end(0, 100.5, SIGKILL)
    job.end(1, 101, SIGTERM)
    assert job.ooms("rank", "cause", "fatal", "died_afterwards") == [(2, "unknown", False, [0, 1])]
    assert job.document()["alerts"] == []


def test_each_attempt_of_an_elastic_job_has_a_first_rank_of_its_own():
    job = Job([0, 3600])
    for start, culprit in ((0, 0), (20, 1)):
        job.oom(culprit, start + 10)
        job.end(culprit, start + 11, 1)
        job.end(1 - culprit, start + 12, SIGKILL)
        job.start(start + 20)
    assert job.ooms("rank", "first", "died_afterwards") == [(0, True, [1]), (1, True, [0])]
