"""What waits in an agent, what outlives it, and what a collector makes of news that comes late or not at all."""

import asyncio
import contextlib
import logging
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from collector.test_fleet import FATAL
from rankmem_agent.service import linked_agent
from rankmem_agent.uplink import backlog, link
from rankmem_agent.uplink.backlog import Backlog
from rankmem_agent.uplink.spool import Receipts, Spool
from rankmem_client.client import Client
from rankmem_collector.service import CollectorSettings, running_collector
from rankmem_collector.state import fleet
from rankmem_collector.state.limits import Budget, Limits
from rankmem_proto import channels, rpc
from rankmem_proto.address import ANY_LOCAL_PORT, Address
from rankmem_proto.v1.collector_pb2 import OUTCOME_CAUGHT, Exit, NodeReport, OomEvent
from rankmem_proto.v1.rank_pb2 import Oom
from support.cluster import Cluster, rank
from support.host import RANKMEM
from support.programs import free_address, free_port
from support.rank import Rank
from support.reports import as_json, has_ended, job_when, outcomes
from support.spool import has_spooled_an_exit, spooled
from support.waiting import run_to_its_end, wait_for

CAUGHT = OomEvent(oom=Oom(id="caught"), outcome=OUTCOME_CAUGHT)
OF_KIND = {"sample": {}, "caught": {"ooms": [CAUGHT]}, "exit": {"exit": Exit()}, "fatal": {"ooms": [FATAL]}}


def report(kind, sequence=1, **fields):
    ranks = [rank(0, 10, **OF_KIND[kind])]
    return NodeReport(**{"node": "a", "agent_id": "a", "at": time.time(), **fields}, sequence=sequence, ranks=ranks)


def test_an_oom_is_counted_once_across_restarts_of_both_sides(bare_host):
    data, target = bare_host.folder / "data", free_address()

    def start_agent():
        agent = bare_host.start(RANKMEM, "agent", "--collector", target, "--no-history")
        agent.says("listening for ranks")
        return agent

    agent = start_agent()
    dying = Rank(bare_host, rank=0)
    dying.oom(mib=1)
    dying.step()
    dying.oom(mib=2)
    dying.exit(1)

    wait_for(lambda: has_spooled_an_exit(data, "job"), "the spool")
    agent.kill()
    agent.wait()
    (next(data.glob("spool-*")) / "cut-short.report").write_bytes(spooled(data)[0].read_bytes()[:-1])
    unsent = {path: path.read_bytes() for path in spooled(data)}

    collector = bare_host.collector(listen=target)
    for restart_collector in (False, False, True):
        for path, content in unsent.items():  # as if the agent had died before it could clear them
            path.write_bytes(content)
        if restart_collector:
            collector.process.kill()
            collector.process.wait()
            collector = bare_host.collector(listen=target)
        agent = start_agent()
        wait_for(lambda: not spooled(data), "the spool to empty")
        assert outcomes(job_when(collector, has_ended)) == ["caught", "fatal"]
        assert [each.value for each in collector.series("rankmem_job_ooms_total", outcome="fatal")] == [1]
        client = Client(collector=target)
        (entry,), _ = client.entries(None)
        stored = as_json(client.record(entry.record_id, with_timeline=False)[0])
        assert (outcomes(stored), stored["caught_ooms"], len(stored["alerts"])) == (["caught", "fatal"], 1, 1)
        agent.terminate()
        assert agent.wait() == 0
        assert "cut-short.report, which is damaged" in agent.output


def test_an_oom_is_sent_again_to_a_collector_that_died_as_it_took_it():
    async def deliver():
        settings = CollectorSettings(Address("127.0.0.1", free_port()), ANY_LOCAL_PORT)
        async with linked_agent("a", str(settings.listen)) as agent:
            async with running_collector(settings):
                agent.uplink.send(report("fatal"))
                await agent.uplink.drained()
            async with running_collector(settings) as second:
                while not (jobs := list(second.fleet.jobs())):
                    await asyncio.sleep(0.05)
                return jobs[0].ooms.counts["fatal"]

    assert run_to_its_end(deliver()) == 1


@pytest.mark.parametrize(("receipts", "pages"), [(Receipts(), True), (Receipts({"other:1"}, {"job"}), False)])
def test_an_old_oom_pages_unless_a_replica_has_paged_for_it(tmp_path, receipts, pages):
    with contextlib.closing(Spool(tmp_path / "spool-a")) as spool:
        spool.put(report("fatal", at=time.time() - 1000), receipts)

    async def deliver():
        async with running_collector(CollectorSettings(ANY_LOCAL_PORT, ANY_LOCAL_PORT)) as collector:
            async with linked_agent("a", collector.target, data_dir=tmp_path) as agent:
                await agent.uplink.drained()
            assert collector.fleet.is_silent("a")  # old figures are not exported as new
            return list(collector.fleet.jobs())

    (job,) = run_to_its_end(deliver())
    assert (job.ooms.counts["fatal"], bool(job.alerts.firing)) == (1, pages)


def test_the_spool_remembers_which_replica_has_an_oom(tmp_path):
    def reopened():
        spool = Spool(tmp_path / "spool-a")
        waiting = Backlog(spool)
        waiting.set_collectors(frozenset("xy"))
        return spool, waiting

    spool, waiting = reopened()
    waiting.add(report("fatal"))
    waiting.delivered(*waiting.owed_to("x", 0), "x")
    spool.close()
    spool, waiting = reopened()
    (entry,) = waiting.owed_to("y", 0)
    assert (waiting.owed_to("x", 0), entry.receipts.jobs) == ([], {"job"})
    waiting.delivered(entry, "y")
    spool.close()
    assert not spooled(tmp_path)


def test_an_agent_carries_on_with_no_spool(tmp_path, caplog):
    async def start():
        async with linked_agent("a", free_address(), data_dir=tmp_path / "file"):
            pass

    (tmp_path / "file").touch()
    with caplog.at_level(logging.WARNING):
        run_to_its_end(start())
    assert "OOMs wait in memory alone" in caplog.text


@given(st.lists(st.sampled_from(list(OF_KIND)), max_size=40), st.booleans())
def test_the_backlog_stays_within_its_bounds_and_sheds_fatal_ooms_last(kinds, by_size):
    with pytest.MonkeyPatch.context() as patch:
        if by_size:
            patch.setattr(backlog, "BUFFERED_BYTES", 6 * report("fatal").ByteSize())
        else:
            patch.setattr(backlog, "BUFFERED_REPORTS", 3)
            patch.setattr(backlog, "BUFFERED_REPORTS_WITH_EVENTS", 6)
        waiting = Backlog(None)
        waiting.set_collectors(frozenset("x"))
        for sequence, kind in enumerate(kinds, 1):
            waiting.add(report(kind, sequence))
        kept = [entry.report.sequence for entry in waiting.owed_to("x", 0)]
    assert kept == sorted(kept)
    assert len(kept) <= 10
    fatal = [sequence for sequence, kind in enumerate(kinds, 1) if kind == "fatal"]
    assert set(fatal[-6:]) <= set(kept)
    assert kept[-1:] == [len(kinds)][: len(kinds)]


def test_a_silent_job_is_lost_after_minutes_comes_back_and_is_never_taken_for_ended():
    cluster = Cluster()
    cluster.hear(rank(0, 10), node="a")
    cluster.hear(rank(1, 11), node="b")
    (job,) = cluster.fleet.jobs()
    cluster.wait(400, b=[rank(1, 11)])
    assert not cluster.fleet.is_lost(job)
    cluster.hear(rank(1, 11, exit=Exit(status=1)), node="b")
    assert cluster.fleet.is_lost(job)
    cluster.hear(rank(0, 10), node="a")
    cluster.wait(200)
    assert not cluster.fleet.is_lost(job)

    cluster.now += fleet.FORGET_NODE_SECONDS
    cluster.wait(1)
    assert (list(cluster.fleet.jobs()), cluster.fleet.nodes, job.ended_at) == ([], {}, None)


def test_a_job_that_finished_away_from_its_dead_node_is_not_lost():
    cluster = Cluster()
    cluster.hear(rank(0, 10), node="dead")
    cluster.wait(60, a=[rank(0, 20)])
    cluster.hear(rank(0, 20, exit=Exit(status=0)))
    cluster.wait(300)
    (job,) = cluster.fleet.jobs()
    assert job.ended_at is not None


def test_past_the_limit_new_jobs_are_refused_but_never_an_oom(bare_host):
    collector = bare_host.collector("--max-jobs", "1")
    bare_host.agent(collector)
    first = Rank(bare_host, job_id="first")
    job_when(collector, bool, "first")
    dying, waiting = Rank(bare_host, job_id="dying"), Rank(bare_host, job_id="waiting")
    collector.process.says("refused job 'dying': there are 1 live jobs")
    assert collector.series("rankmem_collector_refusals_total", reason="too_many_jobs")[0].value >= 1
    dying.oom()
    dying.exit(1)
    assert outcomes(job_when(collector, has_ended, "dying")) == ["fatal"]
    assert sorted(job["job_id"] for job in collector.jobs()) == ["dying", "first"]
    first.exit()
    job_when(collector, bool, "waiting")
    waiting.exit()
    assert collector.process.output.count("refused") == 1


@pytest.mark.parametrize("limit", [100, 1000])
def test_a_scrape_stays_within_the_limit_on_series(limit):
    cluster, refused = Cluster(), set()
    cluster.fleet.budget = Budget(Limits(series=limit), lambda kind, who, reason: refused.add(kind))
    nodes = {f"n{node}": [rank(at, at, job_id=f"job-{node}") for at in range(8)] for node in range(40)}
    cluster.wait(3, **nodes)
    assert limit / 4 < len(cluster.series()) <= limit
    assert refused == {"too_many_series"}
    cluster.hear(rank(0, 1, job_id="dying", ooms=[FATAL]), node="new")
    assert cluster.series("rankmem_alert", job_id="dying", alert="OutOfMemory")


def test_a_server_stops_in_silence_though_calls_are_still_winding_up(capfd, caplog):
    """grpcio prints a traceback for a call that ends in the very turn in which the event loop does."""

    async def stop_in_mid_call(clients):
        entered, stopped = [], False

        async def slow_to_end(requests, context):
            entered.append(turns := len(entered))
            try:
                await asyncio.sleep(300)
            finally:
                until = time.monotonic() + 0.3
                while not stopped and time.monotonic() < until:
                    await asyncio.sleep(0)
                for _ in range(turns):
                    await asyncio.sleep(0)

        service = rpc.handlers(rpc.COLLECTOR_SERVICE, Report=slow_to_end)
        async with channels.serving(service, message_limit_bytes=1000) as server:
            target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            await server.start()
            report = rpc.caller(
                clients.enter_context(channels.blocking_channel(target)), rpc.COLLECTOR_SERVICE, "Report"
            )
            calls = [report(iter(())) for _ in range(8)]
            while len(entered) < len(calls):
                await asyncio.sleep(0.01)
        stopped = True

    with contextlib.ExitStack() as clients:
        asyncio.run(stop_in_mid_call(clients))
    assert "Traceback" not in capfd.readouterr().err + caplog.text


def test_a_report_that_may_have_lain_in_a_buffer_is_taken_only_with_its_true_age():
    async def deliver():
        async with (
            running_collector(CollectorSettings(ANY_LOCAL_PORT, ANY_LOCAL_PORT)) as collector,
            linked_agent("a", collector.target) as agent,
        ):
            agent.uplink.send(report("sample"))
            await agent.uplink.drained()
            collector.fleet.clock = lambda: time.monotonic() + 60  # as a frozen collector finds it on waking
            agent.uplink.send(report("sample"))
            await agent.uplink.drained()
            return collector.fleet.nodes["a"].report.age_seconds

    assert run_to_its_end(deliver()) >= link.RETRY_SECONDS / 2
