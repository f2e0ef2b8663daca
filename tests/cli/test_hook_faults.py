"""A hook that does not work, from a rank through a real agent and collector to all that shows it."""

import pytest

from rankmem_agent.control import LISTED_FAULTS
from rankmem_agent.ranks.messages import FAULT_DETAIL_LIMIT, FAULT_LIMIT, FAULT_NAME_LIMIT, accepted
from rankmem_agent.ranks.quotas import Limits, OverLimitError, Quotas
from rankmem_agent.ranks.usage import Usage
from rankmem_cli.doctor import hooks
from rankmem_client.client import ask_agent
from rankmem_proto import channels, rpc
from rankmem_proto.rpc import CONTROL_SERVICE
from rankmem_proto.v1.control_pb2 import ControlRequest
from rankmem_proto.v1.rank_pb2 import HookFault, RankMessage, Sample
from support.host import RANKMEM
from support.rank import Rank
from support.records import KEEP, record, store_in
from support.reports import has_ended, job_when

METRIC = "rankmem_job_hook_fault_ranks"
HOSTILE = '[bold]\x1b[2J"\n'


@pytest.fixture
def collector(bare_host):
    started = bare_host.collector()
    bare_host.agent(started)
    return started


def in_doctor(host):
    return [(each.status, each.detail) for each in hooks.check(ask_agent(str(host.socket), "Inspect"))]


def in_metrics(collector):
    return {(each.labels["hook"], each.labels["kind"]): each.value for each in collector.series(METRIC, job_id="job")}


def test_a_fault_shows_in_the_report_the_summary_a_metric_and_doctor(bare_host, collector):
    first, second, sound = (Rank(bare_host, rank=number) for number in range(3))
    assert in_doctor(bare_host) == [("ok", "no fault in 3 connected ranks")]
    first.fault("steps", count=30, detail="TypeError")
    second.fault("steps", count=10, detail="TypeError")
    second.fault("allocator", "missing", detail=HOSTILE)
    second.fault("telepathy", "jammed")
    job = job_when(collector, lambda job: [len(rank["hook_faults"]) for rank in job["ranks"]] == [1, 3, 0])
    assert job["ranks"][0]["hook_faults"] == [{"hook": "steps", "kind": "failing", "count": 30, "detail": "TypeError"}]
    assert in_metrics(collector) == {("steps", "failing"): 2, ("allocator", "missing"): 1, ("other", "other"): 1}
    steps = "probe's steps hook is failing in 2 ranks (TypeError, 40 times), so steps may go uncounted"
    newer = "probe's telepathy hook is jammed in 1 rank, so some figures may be missing"
    found = in_doctor(bare_host)
    assert (found[0], found[2]) == (("warning", f"job job: the {steps}"), ("warning", f"job job: the {newer}"))

    second.exit()
    job_when(collector, lambda job: job["ranks"][1]["state"] == "ended")
    assert in_metrics(collector) == {("steps", "failing"): 1}
    assert len(in_doctor(bare_host)) == 1

    first.exit()
    sound.exit()
    job_when(collector, has_ended)
    summary = bare_host.finish(RANKMEM, "report", "job", "--collector", collector.target).stdout
    assert f"The {steps}." in summary and f"The {newer}." in summary
    assert r"""allocator hook is missing in 1 rank ([bold]\x1b[2J" )""" in summary
    assert "No rank allocated" not in summary  # that is not known


def test_a_user_sees_only_their_own_ranks_faults_and_root_sees_all(bare_host, collector):
    ranks = {name: Rank(bare_host, job_id=name, uid=uid) for name, uid in {"ann": 60001, "bob": 60002}.items()}
    ranks["unverified"] = Rank(bare_host, job_id="unverified", verified=False)
    for rank in ranks.values():
        rank.fault("oom")
    assert [rank.visible_faults() for rank in ranks.values()] == [["ann"], ["bob"], ["ann", "bob", "unverified"]]
    with channels.blocking_channel(channels.unix_target(bare_host.socket)) as channel:
        status = rpc.caller(channel, CONTROL_SERVICE, "Inspect")(ControlRequest(), 60)
    assert not status.HasField("probes")
    assert [each.status for each in hooks.check(status)] == ["skipped"]


def test_too_many_faults_and_too_long_ones_are_cut_and_the_rank_is_still_heard(bare_host, collector):
    ranks = [Rank(bare_host, rank=number) for number in range(2)]
    for number in range(FAULT_LIMIT + 5):
        ranks[0].fault(str(number) + "h" * 500, "k" * 500, (1 << 64) - 1, "d" * 500)
    ranks[1].fault("0" + "h" * 500, "k" * 500, (1 << 64) - 1)
    ranks[1].fault("exit")
    for rank in ranks:
        rank.step()
    job = job_when(collector, lambda job: [rank["steps"] for rank in job["ranks"]] == [1, 1])
    lengths = [[len(fault[key]) for key in ("hook", "kind", "detail")] for fault in job["ranks"][0]["hook_faults"]]
    assert lengths == [[FAULT_NAME_LIMIT, FAULT_NAME_LIMIT, FAULT_DETAIL_LIMIT]] * FAULT_LIMIT
    assert in_metrics(collector) == {("other", "other"): 2, ("exit", "failing"): 1}
    assert in_doctor(bare_host)[LISTED_FAULTS:] == [("warning", "and 1 more fault")]


def test_faults_count_towards_what_a_user_may_have_the_agent_keep():
    sample = Sample(hook_faults=[HookFault(hook="steps", detail="d" * 100)] * 10)
    message = accepted(RankMessage(sample=sample).SerializeToString(), first=False)
    usage = Usage(Quotas(Limits(kept_bytes=2000)))
    usage.charge(1000, "first", message)
    usage.charge(1000, "first", message)
    with pytest.raises(OverLimitError):
        usage.charge(1000, "second", message)


def test_a_job_that_was_stored_with_no_word_of_its_hooks_is_summed_up(bare_host):
    old = record("old")
    store_in(bare_host.folder / "data").save(old, KEEP)
    assert old.job.ranks[0].hook_faults is None
    result = bare_host.finish(RANKMEM, "report", "old")
    assert result.returncode == 0 and "No alerts." in result.stdout and "hook" not in result.stdout
