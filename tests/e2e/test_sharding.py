"""Several collectors: who gets what, and that each thing is shown once."""

import asyncio
import collections
import contextlib
import itertools
import json
import signal
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmem_agent.service import linked_agent
from rankmem_agent.uplink import sharding, uplink
from rankmem_client.client import Client
from rankmem_client.members import Directory
from rankmem_client.merging import merged
from rankmem_collector.service import CollectorSettings, running_collector
from rankmem_proto.address import ANY_LOCAL_PORT, Address, SetupError
from rankmem_proto.v1.collector_pb2 import OUTCOME_FATAL, NodeReport, OomEvent, RankCard, RankReport
from rankmem_proto.v1.machine_pb2 import NVML_STATE_OK, Card, Cards, Holder
from rankmem_proto.v1.query_pb2 import JobsReply, JobsRequest, RecordsReply, RecordsRequest
from rankmem_proto.v1.rank_pb2 import Allocator, Identity, Oom, Risk
from support.host import RANKMEM
from support.programs import free_port
from support.rank import Rank
from support.scrape import scraped_samples
from support.waiting import run_to_its_end, wait_for

JOBS = [f"job-{number}" for number in range(24)]


@given(st.text(), st.frozensets(st.text(max_size=5), min_size=1, max_size=8), st.text(max_size=6))
def test_a_new_collector_moves_only_what_it_gains(job, collectors, new):
    before, after = sharding.job_owners(job, collectors), sharding.job_owners(job, collectors | {new})
    assert len(before) == min(2, len(collectors))
    assert before <= collectors
    assert after == before or after - before == {new}


def test_jobs_are_spread_evenly_and_alike_in_every_release():
    collectors = frozenset(f"10.0.0.{number}:19470" for number in range(5))
    load = collections.Counter(key for job in range(5000) for key in sharding.job_owners(f"slurm-{job}", collectors))
    assert all(1850 < jobs < 2150 for jobs in load.values())
    # Agents of two releases must agree, or a job's ranks would part during an upgrade.
    assert sorted(sharding.job_owners("slurm-1", collectors)) == ["10.0.0.1:19470", "10.0.0.3:19470"]


def node_report(jobs=JOBS, **of_each):
    ranks = [
        RankReport(
            identity=Identity(process_id=f"p{gpu}", job_id=job),
            steps=1,
            cards=[RankCard(gpu_uuid=f"GPU-{gpu}", allocator=Allocator(allocated_bytes=1))],
            **of_each,
        )
        for gpu, job in enumerate(jobs)
    ]
    gpus = [Card(uuid=f"GPU-{gpu}", total_bytes=9, holders=[Holder(pid=1)]) for gpu in range(len(jobs))]
    return NodeReport(node="node", cards=Cards(state=NVML_STATE_OK, cards=gpus), ranks=ranks)


def test_a_job_comes_with_the_whole_state_of_its_gpus():
    report, collectors = node_report(), frozenset("abcd")
    for key in collectors:
        part = sharding.share(report, key, collectors)
        assert len(part.ranks) + len(part.elsewhere) == len(JOBS)
        own = [report.cards.cards[JOBS.index(rank.identity.job_id)] for rank in part.ranks]
        assert list(part.cards.cards) == (own if part.jobs_only else list(report.cards.cards))


def test_a_name_stands_for_its_addresses_and_keeps_them_when_a_look_up_fails():
    records = {"many": ["10.0.0.1", "10.0.0.2"], "one": ["10.0.0.3"]}

    def resolver(name):
        if name not in records:
            raise socket.gaierror
        return records[name]

    directory = Directory(Address.parse_list("many:1, one:1,gone:1,10.0.0.1:1,"), resolver)
    members = directory.members()
    assert [(each.key, each.name, each.address and each.address.host) for each in members] == [
        ("10.0.0.1:1", "many", "10.0.0.1"),
        ("10.0.0.2:1", "many", "10.0.0.2"),
        ("one:1", "one", "10.0.0.3"),
        ("gone:1", "gone", None),
    ]
    records.clear()
    assert directory.members() == members


def test_jobs_and_nodes_each_have_two_collectors_and_follow_a_name_that_changes(monkeypatch):
    monkeypatch.setattr(uplink, "LOOK_UP_SECONDS", 0.2)
    monkeypatch.setattr(uplink, "OUTAGE_LOOK_UP_SECONDS", 0.1)
    hosts, port = [f"127.0.0.{number}" for number in (1, 2, 3, 4)], free_port()
    in_dns = hosts[:3]

    def tally(collectors, name, label):
        samples = [sample for each in collectors for sample in scraped_samples(each.fleet) if sample.name == name]
        return collections.Counter(sample.labels[label] for sample in samples), {sample.value for sample in samples}

    async def watch():
        async with contextlib.AsyncExitStack() as stack:
            settings = (CollectorSettings(Address(host, port), ANY_LOCAL_PORT) for host in hosts)
            collectors = [await stack.enter_async_context(running_collector(each)) for each in settings]
            linked = linked_agent("node", f"collectors:{port}", resolver=lambda name: list(in_dns))
            agent = await stack.enter_async_context(linked)

            async def settles(jobs):
                for attempt in itertools.count():
                    copies = tally(collectors, "rankmem_rank_info", "job_id")[0]
                    loads = [len(list(each.fleet.jobs())) for each in collectors[: len(in_dns)]]
                    if copies == dict.fromkeys(jobs, 2) and all(loads):
                        break
                    assert attempt < 200, (copies, loads)
                    agent.uplink.send(node_report(jobs))
                    await agent.uplink.drained()
                    await asyncio.sleep(0.1)
                # One that a job has left says nothing of it, least of all that it ended.
                assert sorted(job.job_id for each in collectors for job in each.fleet.jobs()) == sorted(jobs * 2)
                assert tally(collectors, "rankmem_node_probes", "node") == ({"node": 2}, {len(JOBS)})
                assert set(tally(collectors, "rankmem_gpu_total_bytes", "gpu_uuid")[0].values()) == {2}

            await settles(JOBS)
            assert not any(collectors[3].fleet.jobs())
            in_dns.append(hosts[3])
            await settles(JOBS)
            await settles([f"{job}-renamed" for job in JOBS])

            agent.uplink.send(node_report(ooms=[OomEvent(oom=Oom(id="o"), outcome=OUTCOME_FATAL)]))
            await agent.uplink.drained()
            client = Client(collector=",".join(each.target for each in collectors))
            jobs = await asyncio.to_thread(client.jobs, JobsRequest(), 60)
            shown = [(job.job_id, len(job.ooms), len(job.alerts)) for job in jobs if job.ooms]
            assert sorted(shown) == [(job, 1, 1) for job in sorted(JOBS)]

    run_to_its_end(watch())


def test_a_frozen_collector_holds_up_no_command_and_catches_up(bare_host):
    collectors = [bare_host.collector("--data-dir", bare_host.folder / name) for name in "ab"]
    listed = ",".join(each.target for each in collectors)
    agent = bare_host.start(RANKMEM, "agent", "--collector", listed)
    agent.says(f"reporting to the collector at {collectors[0].target}")
    collectors[0].process.send_signal(signal.SIGSTOP)
    rank = Rank(bare_host)
    rank.oom()
    rank.exit(1)
    wait_for(lambda: [job for job in Client(collector=listed).jobs(JobsRequest(), 280) if job.ended_at], "the job")
    result = bare_host.finish(RANKMEM, "jobs", "--json")
    assert [job["outcome"] for job in json.loads(result.stdout)["jobs"]] == ["oom"]
    assert f"the collector at {collectors[0].target} does not answer" in result.stderr

    agent.says(f"reports wait: the collector at {collectors[0].target} does not answer")
    collectors[0].process.send_signal(signal.SIGCONT)
    wait_for(lambda: [job for job in collectors[0].jobs() if job["ended_at"]], "the thawed one to catch up")
    result = bare_host.finish(RANKMEM, "report", "--json", "--collector", listed, "job")
    (job,) = json.loads(result.stdout)["jobs"]
    assert (len(job["ooms"]), len(job["alerts"]), result.stderr) == (1, 1, "")


def entry(record_id, started_at, ended_at=None, outcome="finished", **more):
    known = {"record_id": record_id, "started_at": started_at, "ended_at": ended_at, "outcome": outcome}
    return json.dumps({"job_id": "train", "user": "ann", "as_of": 100, **known, **more})


@pytest.mark.parametrize(
    ("one", "other", "shown"),
    [
        ([entry("a", 1, 5), entry("b", 6, 9)], [entry("a", 1, 5), entry("b", 6, 9)], "ba"),
        ([entry("a", 1, 5)], [entry("late", 3, 5)], "a"),  # it was restarted, and heard another node first
        ([entry("a", 1, 5)], [entry("b", 6, 9)], "ba"),  # each has a run that the other lacks
        ([entry("a", 1, outcome="lost")], [entry("b", 2, outcome="running")], "b"),
        ([entry("a", 1, outcome="running", steps=3)], [entry("b", 2, 5, steps=3)], "b"),  # one is a moment behind
        ([entry("a", 1, 5, steps=3)], [entry("b", 4, outcome="running", steps=9)], "b"),  # the job was moved
        ([entry("a", 1, 5)], [entry("b", 2, 5, user="bob")], "ba"),
        ([entry("a", 1, 5)], [entry("b", 2, 5, job_id="train~1000")], "a"),
    ],
)
def test_replicas_copies_of_a_run_are_one_row(one, other, shown):
    for replies in ((one, other), (other, one)):
        reply = merged(RecordsRequest(), [RecordsReply(entries=each) for each in replies], [])
        assert "".join(json.loads(each)["record_id"] for each in reply.entries) == shown


def test_what_only_one_replica_knows_is_kept():
    warning, death = {"name": "OomRisk", "severity": "warning"}, {"name": "OutOfMemory", "severity": "critical"}
    ooms = [
        {"id": str(at), "rank": 0, "step": 1, "at": at, "outcome": word} for at, word in ((1, "caught"), (2, "fatal"))
    ]
    one = entry("a", 1, 9, ranks=[], ooms=[ooms[1] | {"outcome": "pending"}], alerts=[warning | {"fired_at": 1}])
    other = entry("a", 2, 9, ranks=[], ooms=ooms, alerts=[warning | {"fired_at": 1.5}, death | {"fired_at": 2}])
    (job,) = map(json.loads, merged(JobsRequest(), [JobsReply(jobs=[one]), JobsReply(jobs=[other])], []).jobs)
    assert [(oom["id"], oom["outcome"]) for oom in job["ooms"]] == [("1", "caught"), ("2", "fatal")]
    assert [alert["fired_at"] for alert in job["alerts"]] == [1, 2]


def test_an_answer_with_a_new_key_is_read_and_one_with_a_new_kind_of_value_is_refused():
    def listed(**more):
        return merged(RecordsRequest(), [RecordsReply(entries=[entry("a", 1, **more)])] * 2, []).entries

    assert listed(from_the_future=[1]) == listed()
    with pytest.raises(SetupError, match=r"may be from a newer rankmem: .*'paused' - at `\$.outcome`"):
        listed(outcome="paused")


def test_a_rank_hears_one_voice():
    ours, theirs = (Risk(id=f"warning/leak/{rank}", severity="warning") for rank in (1, 2))
    critical = Risk(id="critical/leak/2", severity="critical")
    assert uplink.to_tell(ours, [theirs, ours]) is ours
    assert uplink.to_tell(ours, [None, ours]) is ours  # a restarted replica has yet to see the trend
    assert uplink.to_tell(ours, []) is ours  # neither answers
    assert uplink.to_tell(ours, [ours, critical]) is critical
    assert uplink.to_tell(ours, [None, None]) is None
