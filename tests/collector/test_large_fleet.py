"""What a collector with thousands of ranks passes over, sheds and leaves out of its metrics."""

from itertools import pairwise

import pytest
from benchmarks.fleet_load import MIB, make_nodes

from rankmem_collector.ingest.lateness import Lateness
from rankmem_collector.ingest.stream import Stream
from rankmem_collector.metrics.health import Health
from rankmem_collector.state.fleet import LONGEST_LULL_SECONDS, Fleet, lull_seconds
from rankmem_core.alerts.thresholds import Thresholds
from support.scrape import scraped_samples


class Large:
    """Three nodes of one job, treated as if there were thousands."""

    def __init__(self):
        self.now, self.behind_seconds, self.health = 0, 0, Health()
        self.fleet = Fleet(Thresholds(), clock=lambda: self.now + self.behind_seconds)
        self.nodes = make_nodes(4, one_job=True)[1:]  # those whose floors are steady
        self.answers = {node: [] for node in self.nodes}
        self.lateness = Lateness()
        self._streams = {node: Stream(self.fleet, self.health, self.lateness) for node in self.nodes}

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.fleet.lull_seconds = LONGEST_LULL_SECONDS
            for node, stream in self._streams.items():
                glance = stream.glance(data := node.advance(self.now).SerializeToString())
                answer = stream.pass_over(glance) if stream.can_pass_over(glance) else stream.analyse(data, glance)
                self.answers[node] += [(self.now, answer)] if answer else []
            self.fleet.sweep()

    def fall_behind(self, seconds):
        """With the thousands of other nodes."""
        self.behind_seconds = seconds
        for _ in range(2000):
            self.lateness.add(seconds)

    def count(self, name):
        return self.health.registry.get_sample_value(f"rankmem_collector_{name}_total")

    def samples(self, worst_ranks=None):
        return scraped_samples(self.fleet, worst_ranks)

    @property
    def job(self):
        (job,) = self.fleet.jobs()
        return job


@pytest.fixture
def large():
    return Large()


def test_a_small_fleet_analyses_every_report():
    assert (lull_seconds(1000), lull_seconds(100_000)) == (0, LONGEST_LULL_SECONDS)


def test_quiet_ranks_stay_alive_and_their_agents_are_answered_in_time(large):
    large.run(120)
    assert large.count("quiet_reports") > 0.75 * large.count("reports")
    assert len(large.job.roster.live) == 24
    assert not large.job.alerts.history
    for answers in large.answers.values():
        assert all(later[0] - earlier[0] <= 4 for earlier, later in pairwise(answers))


def test_a_leak_is_found_and_quiet_nodes_hear_of_it_at_once(large):
    large.run(30)
    large.nodes[0].leak_bytes[3] = 200 * MIB
    large.run(30)
    assert large.job.alerts.firing["OomRisk"].condition.rank == 11
    heard_at = [next(at for at, answer in answers if answer.risks) for answers in large.answers.values()]
    assert max(heard_at) - min(heard_at) <= 1


def test_past_its_capacity_it_sheds_samples_and_says_so_but_keeps_ooms(large):
    large.run(20)
    for node in large.nodes:
        node.leak_bytes[0] = 20 * MIB  # so that every report has news
    large.run(2)
    assert large.count("shed_reports") == 0
    large.fall_behind(2)
    large.run(2)
    large.nodes[1].kill(2)
    large.run(1)
    assert large.count("shed_reports") == 8
    assert large.job.alerts.firing["OutOfMemory"].condition.rank == 18


def test_however_far_behind_it_analyses_each_node_once_in_a_lull(large):
    large.nodes[0].leak_bytes[0] = 20 * MIB
    large.run(20)
    large.fall_behind(5)
    large.run(40)
    assert all(large.now - each.track.seconds <= LONGEST_LULL_SECONDS for each in large.job.roster.live.values())


def test_one_node_whose_clock_slips_is_not_taken_for_overload(large):
    slipped, advance = large.nodes[0], large.nodes[0].advance
    slipped.leak_bytes[0] = 10 * MIB
    large.run(10)
    slipped.advance = lambda seconds: advance(seconds - 3)
    large.run(200)
    assert large.count("shed_reports") == 0


def test_worst_ranks_cuts_the_series_down(large):
    large.nodes[2].leak_bytes[5] = 100 * MIB
    large.run(25)
    everything, few = large.samples(), large.samples(worst_ranks=1)
    assert len({each.labels["rank"] for each in everything if each.name == "rankmem_rank_headroom_bytes"}) == 24
    assert {each.labels["rank"] for each in few if each.name.startswith("rankmem_rank_")} == {"29"}
    assert {each.name for each in few} == {each.name for each in everything if not each.name.startswith("rankmem_gpu_")}
