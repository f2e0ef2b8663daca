"""The columns that a glance reads, against the whole report."""

import random

import pytest

from rankmem_collector.ingest.glance import Glance, used_cards
from rankmem_collector.ingest.lull import Lull
from rankmem_proto.v1.collector_pb2 import NodeReport

GIB = 1 << 30


def random_report(chance):
    """Each kind of field is in all of its ranks, in none, or in some."""
    shares = {}

    def has(what):
        return chance.random() < shares.setdefault(what, chance.choice([0, 0.5, 1, 1]))

    report = NodeReport(sequence=chance.randrange(3), monotonic_seconds=chance.randrange(3))
    report.host.available_bytes = chance.randrange(3) * GIB
    for number in range(chance.randrange(5)):
        rank = report.ranks.add()
        rank.identity.process_id = str(number)
        if has("cgroup"):
            rank.cgroup.available_bytes = chance.randrange(3) * GIB
        if has("sample"):
            rank.steps = 7 * has("steps")
        for _ in range(chance.choice([0, 1, 1, 1, 2])):
            card = rank.cards.add(capacity_bytes=chance.randrange(3) * GIB if has("nvml") else None)
            if has("allocator"):
                card.allocator.peak_allocated_bytes = chance.randrange(1, 9) * GIB
                for name in ("low", "step_end")[: rank.HasField("steps") + bool(rank.steps)]:
                    if has(name):
                        getattr(card.allocator, name).allocated_bytes = chance.randrange(GIB)
    return report


def test_a_glance_reads_what_the_whole_report_says():
    chance = random.Random(0)
    for _ in range(3000):
        report = random_report(chance)
        glance, used = Glance(report.SerializeToString()), [(rank, card.allocator) for rank, card in used_cards(report)]
        assert (glance.sequence, glance.seconds) == (report.sequence, report.monotonic_seconds)
        assert glance.rank_count == len(report.ranks)
        assert glance.peaks == [each.peak_allocated_bytes for _, each in used]
        assert glance.floors == [(each.step_end if rank.steps else each.low).allocated_bytes for rank, each in used]


def test_a_report_is_no_news_after_itself_whatever_came_before():
    chance, lull = random.Random(1), Lull()
    for _ in range(3000):
        report = random_report(chance)
        glance = Glance(report.SerializeToString())
        lull.covers(glance, 10)
        lull.begin(glance, report)
        assert lull.covers(glance, 10)


def _card(report):
    return report.ranks[1].cards[0]


NEWS = {
    "an OOM": lambda report: report.ranks[1].ooms.add(),
    "an exit": lambda report: report.ranks[1].exit.SetInParent(),
    "a census": lambda report: report.ranks[1].census.SetInParent(),
    "leaving": lambda report: setattr(report, "leaving", True),
    "a new rank": lambda report: report.ranks.add().identity.SetInParent(),
    "a higher floor": lambda report: setattr(_card(report).allocator.step_end, "allocated_bytes", 11 * GIB),
    "a lower floor": lambda report: setattr(_card(report).allocator.step_end, "allocated_bytes", GIB),
    "a higher peak": lambda report: setattr(_card(report).allocator, "peak_allocated_bytes", 30 * GIB),
    "a neighbour": lambda report: setattr(_card(report), "capacity_bytes", 60 * GIB),
    "less RAM on the node": lambda report: setattr(report.host, "available_bytes", 50 * GIB),
    "less RAM in a cgroup": lambda report: setattr(report.ranks[1].cgroup, "available_bytes", 50 * GIB),
    "a lull's end": lambda report: setattr(report, "monotonic_seconds", 10),
}


@pytest.mark.parametrize("news", NEWS)
def test_what_is_news(news):
    report, lull = NodeReport(host={"available_bytes": 100 * GIB}), Lull()
    for floor_gib in (15, 10):
        rank = report.ranks.add(identity={}, steps=9, cgroup={"available_bytes": 100 * GIB})
        allocator = {"peak_allocated_bytes": 20 * GIB, "step_end": {"allocated_bytes": floor_gib * GIB}}
        rank.cards.add(capacity_bytes=80 * GIB, allocator=allocator)
    lull.begin(Glance(report.SerializeToString()), report)
    report.ranks[0].cards[0].allocator.ClearField("step_end")  # its neighbour is in the middle of a long step
    assert lull.covers(Glance(report.SerializeToString()), 10)
    NEWS[news](report)
    assert not lull.covers(Glance(report.SerializeToString()), 10)
