"""What an agent holds back at a slow pace, and what the report that it then sends has."""

import random
from itertools import pairwise

import pytest

from rankmem_agent.uplink.folding import fold
from rankmem_proto.v1.collector_pb2 import NodeReport, Pace
from support.folder import Folder

MIB, GIB = 1 << 20, 1 << 30


def random_report(chance, second):
    report = NodeReport(sequence=second, monotonic_seconds=second)
    rank = report.ranks.add(identity={"process_id": "p"}, steps=second if chance.random() < 0.7 else None)
    if chance.random() < 0.2:
        rank.census.steps = second
    figures = {"allocated_bytes": chance.randrange(1, 99), "in_same_pass": chance.random() < 0.8}
    figures |= {name: chance.randrange(1, 99) for name in ("new_peak_bytes", "high_bytes") if chance.random() < 0.5}
    figures |= {
        name: {"allocated_bytes": chance.randrange(99)} for name in ("low", "step_end") if chance.random() < 0.5
    }
    rank.cards.add(gpu_uuid="g", allocator=figures)
    return report


def test_a_fold_has_the_latest_sample_and_every_peak_and_minimum():
    chance = random.Random(0)
    for _ in range(2000):
        reports = [random_report(chance, second) for second in range(1, chance.randrange(2, 7))]
        before = [each.SerializeToString() for each in reports]
        folded = fold(reports)
        assert [each.SerializeToString() for each in reports] == before  # other links share them
        assert folded.sequence == reports[-1].sequence

        ranks, (rank,) = [each.ranks[0] for each in reports], folded.ranks
        assert (rank.steps, rank.census.steps) == (max(r.steps for r in ranks), max(r.census.steps for r in ranks))
        if not (samples := [each.cards[0].allocator for each in ranks if each.steps]):
            continue
        allocator = rank.cards[0].allocator
        assert allocator.allocated_bytes == samples[-1].allocated_bytes
        assert allocator.in_same_pass == all(each.in_same_pass for each in samples)
        for name in ("new_peak_bytes", "high_bytes"):
            assert getattr(allocator, name) == max(getattr(each, name) for each in samples)
            assert allocator.HasField(name) == any(each.HasField(name) for each in samples)
        for name in ("low", "step_end"):
            levels = [getattr(each, name).allocated_bytes for each in samples if each.HasField(name)]
            assert allocator.HasField(name) == bool(levels)
            assert getattr(allocator, name).allocated_bytes == min(levels, default=0)


def steady(second):
    report = NodeReport(monotonic_seconds=second, host={"available_bytes": 100 * GIB})
    for floor_gib in (15, 10):
        rank = report.ranks.add(identity={"process_id": str(floor_gib)}, steps=9, cgroup={"available_bytes": 100 * GIB})
        allocator = {"peak_allocated_bytes": 20 * GIB, "step_end": {"allocated_bytes": floor_gib * GIB}}
        rank.cards.add(capacity_bytes=80 * GIB, allocator=allocator)
    return report


def gpu(report):
    return report.ranks[1].cards[0]


EVENTS = {
    "an OOM": lambda report: report.ranks[1].ooms.add(),
    "an exit": lambda report: report.ranks[1].exit.SetInParent(),
    "leaving": lambda report: setattr(report, "leaving", True),
}
NEWS = {
    "a new rank": lambda report: report.ranks.add(identity={"process_id": "new"}),
    "a new GPU": lambda report: report.ranks[1].cards.add(gpu_uuid="new"),
    "a record floor": lambda report: setattr(gpu(report).allocator.step_end, "allocated_bytes", 10 * GIB + 20 * MIB),
    "a lower floor": lambda report: setattr(gpu(report).allocator.step_end, "allocated_bytes", GIB),
    "a higher peak": lambda report: setattr(gpu(report).allocator, "peak_allocated_bytes", 30 * GIB),
    "a neighbour": lambda report: setattr(gpu(report), "capacity_bytes", 60 * GIB),
    "less RAM on the node": lambda report: setattr(report.host, "available_bytes", 50 * GIB),
    "less RAM in a cgroup": lambda report: setattr(report.ranks[1].cgroup, "available_bytes", 50 * GIB),
}


def is_sent(change, pace=None, **state):
    folder, report = Folder(pace or Pace(quiet_seconds=10)), steady(2)
    assert folder.add(steady(1))
    report.ranks[0].cards[0].allocator.ClearField("step_end")  # this one is in the middle of a long step
    assert not folder.add(report)
    change(report)
    return folder.add(report, **state) is not None


@pytest.mark.parametrize("name", [*EVENTS, *NEWS])
def test_news_is_sent_at_once_and_only_events_are_when_the_collector_is_busy(name):
    change = (EVENTS | NEWS)[name]
    assert is_sent(change)
    assert is_sent(change, Pace(quiet_seconds=10, news_seconds=5)) == (name in EVENTS)
    assert is_sent(change, awaits_answer=True) == (name in EVENTS)


def test_quiet_nodes_that_began_together_take_turns_and_none_is_late():
    folders = [Folder(Pace(quiet_seconds=10), phase=number / 10 + 0.05) for number in range(10)]
    sent_at = [[second for second in range(100) if folder.add(steady(second))] for folder in folders]
    assert sorted(second for seconds in sent_at for second in seconds[1:]) == list(range(1, 100))
    assert all(later - earlier <= 10 for seconds in sent_at for earlier, later in pairwise(seconds))


def test_a_floor_that_only_jitters_stops_being_news():
    chance, folder, sent = random.Random(0), Folder(Pace(quiet_seconds=10)), []
    for second in range(400):
        gpu(report := steady(second)).allocator.step_end.allocated_bytes += chance.randrange(700 * MIB)
        sent.append(folder.add(report) is not None)
    assert sum(sent[200:]) == 20
