"""Reports wait in the agent while the collector is away."""

import signal

from rankmem_agent.service import linked_agent
from rankmem_agent.uplink import backlog
from rankmem_collector.query import find_jobs
from rankmem_collector.service import CollectorSettings, running_collector
from rankmem_proto.address import ANY_LOCAL_PORT, Address
from rankmem_proto.v1 import collector_pb2
from rankmem_proto.v1.collector_pb2 import NodeReport, OomEvent, RankReport
from rankmem_proto.v1.query_pb2 import JobsRequest
from rankmem_proto.v1.rank_pb2 import Identity, Oom
from support.programs import free_address, free_port
from support.rank import Rank
from support.reports import as_json, has_ended, job_when, outcomes
from support.waiting import run_to_its_end


def test_a_job_that_dies_while_the_collector_restarts_is_reported_with_each_oom_once(bare_host):
    first = bare_host.collector(listen=free_address())
    agent = bare_host.agent(first)
    rank = Rank(bare_host, rank=0)
    rank.hold(mib=100)
    rank.oom(mib=1)
    job_when(first, lambda job: outcomes(job) == ["pending"])

    first.process.send_signal(signal.SIGSTOP)  # what is sent now is never acknowledged
    rank.step()
    rank.oom(mib=2)
    first.process.kill()
    first.process.wait()
    agent.says("cannot reach the collector")
    rank.exit(1)
    second = bare_host.collector(listen=first.target)

    job = job_when(second, has_ended)
    assert [(oom["requested_bytes"] >> 20, oom["outcome"]) for oom in job["ooms"]] == [(1, "caught"), (2, "fatal")]
    assert [alert["name"] for alert in job["alerts"]] == ["OutOfMemory"]
    counts = {each.labels["outcome"]: each.value for each in second.series("rankmem_job_ooms_total")}
    assert counts == {"caught": 1, "fatal": 1, "unknown": 0}


def report(steps, **rank):
    ranks = [RankReport(identity=Identity(process_id="p", job_id="job"), steps=steps, **rank)]
    return NodeReport(node="node", monotonic_seconds=steps, ranks=ranks)


def delivered_late(reports):
    """The job, as a collector sees it that starts after all the reports were made."""

    async def deliver():
        address = Address("127.0.0.1", free_port())
        async with linked_agent("node", str(address)) as agent:
            for each in reports:
                agent.uplink.send(each)
            async with running_collector(CollectorSettings(address, ANY_LOCAL_PORT)) as collector:
                await agent.uplink.drained()
                return as_json(find_jobs(collector.fleet, JobsRequest()))

    [job] = run_to_its_end(deliver())
    return job


def test_a_long_outage_sheds_samples_and_keeps_the_oom():
    oom = OomEvent(oom=Oom(id="o"), outcome=collector_pb2.OUTCOME_CAUGHT)
    last = 2 * backlog.BUFFERED_REPORTS
    job = delivered_late([report(0, ooms=[oom]), *map(report, range(1, last + 1))])
    assert (outcomes(job), job["ranks"][0]["steps"]) == (["caught"], last)


def test_a_refused_report_holds_up_nothing_and_takes_no_other_with_it():
    def with_oom(step):
        return report(step, ooms=[OomEvent(oom=Oom(id=str(step)), outcome=collector_pb2.OUTCOME_CAUGHT)])

    job = delivered_late([*map(with_oom, range(200)), NodeReport(), *map(with_oom, range(200, 400))])
    assert job["caught_ooms"] == 400
