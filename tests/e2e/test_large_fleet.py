"""Real agents' links and a real collector, which paces three nodes of one job as if they were thousands."""

import asyncio
import contextlib

import pytest
from benchmarks.fleet_load import MIB, make_nodes

from rankmem_agent.service import linked_agent
from rankmem_collector.ingest import pace
from rankmem_collector.service import CollectorSettings, running_collector
from rankmem_proto.address import ANY_LOCAL_PORT, Address
from support.programs import free_port
from support.scrape import scraped_samples
from support.waiting import run_to_its_end


class Large:
    def __init__(self, stack):
        self.nodes = make_nodes(4, one_job=True)[1:]  # those whose floors are steady
        self.risks = {node: {} for node in self.nodes}
        self._stack, self._address = stack, Address("127.0.0.1", free_port())
        self._uplinks, self._seconds = {}, dict.fromkeys(self.nodes, 0)

    async def start_agents(self):
        for node in self.nodes:
            agent = await self._stack.enter_async_context(linked_agent(node.report.node, str(self._address)))
            self._uplinks[node], agent.uplink.on_risks = agent.uplink, self.risks[node].update

    async def start_collector(self):
        settings = CollectorSettings(self._address, ANY_LOCAL_PORT)
        self.collector = await self._stack.enter_async_context(running_collector(settings))

    def sample(self, seconds, nodes=None):
        for node in nodes or self.nodes:
            for _ in range(seconds):
                self._seconds[node] += 1
                self._uplinks[node].send(node.advance(self._seconds[node]))

    async def finish(self):
        """An exit is never held back, so all before it arrives too."""
        for node in self.nodes:
            node.end()
        self.sample(1)
        await asyncio.gather(*(uplink.drained() for uplink in self._uplinks.values()))

    async def until(self, condition, sampling=()):
        while not condition():
            if sampling:
                self.sample(1, sampling)
            await asyncio.sleep(0.05)

    @property
    def reports(self):
        return self.collector.health.registry.get_sample_value("rankmem_collector_reports_total")

    @property
    def job(self):
        (job,) = self.collector.fleet.jobs()
        return job


@pytest.fixture
def with_large_fleet(monkeypatch):
    monkeypatch.setattr(pace, "QUIET_RANKS_PER_SECOND", 0.5)

    def run(test, *, collector_is_up=True):
        async def with_services():
            async with contextlib.AsyncExitStack() as stack:
                large = Large(stack)
                await large.start_agents()
                if collector_is_up:
                    await large.start_collector()
                    await large.until(lambda: large.reports >= 9, sampling=large.nodes)
                await test(large)
                await large.finish()

        run_to_its_end(with_services())

    return run


def test_what_waited_out_an_outage_comes_folded_and_no_peak_is_lost(with_large_fleet):
    async def test(large):
        large.sample(420)
        await large.start_collector()
        await large.finish()
        assert large.reports < 0.15 * 3 * 420
        peaks = [rank.cards[0].allocator.peak_allocated_bytes for node in large.nodes for rank in node.report.ranks]
        assert [each.track.tightest.recent_peak_bytes for each in large.job.ranks.latest()] == peaks
        assert not large.job.alerts.history

    with_large_fleet(test, collector_is_up=False)


def test_a_leak_is_found_and_nodes_that_send_nothing_hear_of_it(with_large_fleet):
    async def test(large):
        large.nodes[0].leak_bytes[3] = 100 * MIB
        await large.until(lambda: large.risks[large.nodes[0]], sampling=large.nodes[:1])
        await large.until(lambda: all(len(risks) == 8 for risks in large.risks.values()))
        assert {(risk.rank, risk.cause) for each in large.risks.values() for risk in each.values()} == {(11, "leak")}

    with_large_fleet(test)


def test_an_oom_does_not_wait_for_its_turn(with_large_fleet):
    async def test(large):
        large.nodes[1].kill(2)
        large.sample(1)
        await large.until(lambda: "OutOfMemory" in large.job.alerts.firing)
        assert large.job.alerts.firing["OutOfMemory"].condition.rank == 18

    with_large_fleet(test)


def test_worst_ranks_cuts_the_series_down(with_large_fleet):
    async def test(large):
        large.nodes[2].leak_bytes[5] = 100 * MIB
        await large.until(lambda: "OomRisk" in large.job.alerts.firing, sampling=large.nodes)
        everything, few = (scraped_samples(large.collector.fleet, worst_ranks) for worst_ranks in (None, 1))
        assert len({each.labels["rank"] for each in everything if each.name == "rankmem_rank_headroom_bytes"}) == 24
        assert {each.labels["rank"] for each in few if each.name.startswith("rankmem_rank_")} == {"29"}
        assert {each.name for each in few} == {each.name for each in everything if "rankmem_gpu_" not in each.name}

    with_large_fleet(test)
