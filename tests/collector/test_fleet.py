"""The collector's state over time, as a scrape and a report show it."""

import subprocess

import pytest

from rankmem_proto.v1 import collector_pb2
from rankmem_proto.v1.collector_pb2 import Exit, OomEvent, RankCard, RankReport
from rankmem_proto.v1.rank_pb2 import Identity, Oom
from support.cluster import GIB, Cluster, rank
from support.programs import require

FATAL = OomEvent(oom=Oom(id="oom", at=5), outcome=collector_pb2.OUTCOME_FATAL)


@pytest.fixture
def cluster():
    return Cluster()


def unprobed(number, pid):
    return RankReport(
        identity=Identity(process_id=f"nvml-{pid}", job_id="job", rank=number),
        uid=1000,
        pid=pid,
        unprobed=True,
        cards=[RankCard(gpu_uuid="GPU-0", gpu_index=3, process_bytes=11 * GIB)],
    )


def test_a_finished_ranks_series_go_at_once_and_the_jobs_go_with_the_last(cluster):
    cluster.hear(rank(0, 10), rank(1, 11))
    assert [each.value for each in cluster.series("rankmem_rank_headroom_bytes")] == [29 * GIB] * 2

    cluster.hear(rank(0, 10), rank(1, 11, exit=Exit(status=0)))
    assert {each.labels["rank"] for each in cluster.series("rankmem_rank_")} == {"0"}

    cluster.hear(rank(0, 10, exit=Exit(status=0)))
    assert cluster.series(job_id="job") == []
    assert cluster.ranks("state", "peak_allocated_bytes") == [(0, "ended", 10 * GIB), (1, "ended", 10 * GIB)]


def test_an_oom_stays_visible_for_minutes_after_its_job_and_then_goes(cluster):
    cluster.hear(rank(0, 10, ooms=[FATAL], exit=Exit(status=1)))
    cluster.wait(120, a=[])
    [alert] = cluster.series("rankmem_alert", alert="OutOfMemory", job_id="job")
    assert (alert.labels["severity"], alert.labels["rank"]) == ("critical", "0")
    assert cluster.series("rankmem_rank_") == []

    cluster.wait(600, a=[])
    assert cluster.series(job_id="job") == []


def test_a_report_that_comes_twice_counts_once(cluster):
    first = cluster.hear(rank(0, 10, ooms=[FATAL]))
    cluster.hear(rank(0, 10, ooms=[FATAL], exit=Exit(status=1)))
    cluster.fleet.ingest(first)
    assert cluster.ranks("state") == [(0, "ended")]
    assert [each.value for each in cluster.series("rankmem_job_ooms_total", outcome="fatal")] == [1]


def test_a_silent_node_shows_only_its_age_until_it_is_heard_again(cluster):
    cluster.hear(rank(1, 11), node="b")
    cluster.wait(60, a=[rank(0, 10)])
    assert [(each.name, each.value) for each in cluster.series(node="b")] == [("rankmem_node_sample_age_seconds", 60)]
    assert cluster.ranks("state") == [(0, "live"), (1, "silent")]

    cluster.wait(1, a=[rank(0, 10)], b=[rank(1, 11)])
    assert cluster.ranks("state") == [(0, "live"), (1, "live")]
    assert cluster.series("rankmem_rank_allocated_bytes", node="b")


def test_a_rank_that_died_while_its_agent_was_down_ends(cluster):
    cluster.hear(rank(0, 10), rank(1, 11), agent="old")
    cluster.wait(60)
    cluster.wait(30, a=[rank(0, 10)])
    assert cluster.ranks("state") == [(0, "live"), (1, "ended")]


def test_a_restarted_rank_is_one_rank_and_its_tightest_life_is_reported(cluster):
    cluster.hear(rank(0, 10, gib=30, exit=Exit(status=1)))
    cluster.wait(5, a=[rank(0, 20)])
    assert [each.value for each in cluster.series("rankmem_rank_allocated_bytes")] == [10 * GIB]

    cluster.hear(rank(0, 20, exit=Exit(status=0)))
    assert cluster.ranks("pid", "peak_allocated_bytes") == [(0, 10, 30 * GIB)]


@pytest.mark.parametrize("gap_seconds", [2, 120])
def test_a_rank_restarted_away_from_a_dead_node_takes_its_number_over(cluster, gap_seconds):
    cluster.hear(rank(1, 11), node="dead")
    cluster.wait(gap_seconds, a=[rank(0, 10)])
    cluster.wait(30, a=[rank(0, 10)], spare=[rank(1, 21)])
    assert cluster.ranks("node", "state") == [(0, "a", "live"), (1, "spare", "live")]


@pytest.mark.parametrize("capacity_bytes", [39 * GIB, None], ids=["NVML", "no NVML"])
def test_an_idle_helper_that_inherits_a_ranks_number_and_outlives_it_is_never_that_rank(cluster, capacity_bytes):
    cluster.hear(rank(0, 99, gib=0), rank(0, 10, capacity_bytes=capacity_bytes))
    assert cluster.ranks("pid") == [(0, 10)]

    cluster.hear(rank(0, 99, gib=0), rank(0, 10, capacity_bytes=capacity_bytes, exit=Exit(status=0)))
    cluster.hear(rank(0, 99, gib=0, exit=Exit(status=0)))
    assert cluster.ranks("pid") == [(0, 10)]


@pytest.mark.parametrize("number", [0, None])
def test_a_rank_that_a_second_agent_on_its_node_sees_through_nvml_is_one_rank(cluster, number):
    """As when two `rankmem run --collector` share a node."""
    cluster.hear(rank(number, 10))
    cluster.hear(unprobed(number, 10), agent="other")
    assert cluster.ranks("probed") == [(0, True)]

    cluster.hear(rank(number, 10, exit=Exit(status=0)))
    assert cluster.ranks("probed", "state") == [(0, True, "ended")]


def test_a_rank_whose_probe_connects_late_leaves_no_ghost(cluster):
    seen = unprobed(None, 10)
    cluster.hear(seen)
    seen.exit.SetInParent()
    cluster.hear(seen, rank(None, 10))
    assert cluster.ranks("probed") == [(0, True)]


@pytest.mark.parametrize(
    "text", ['a"} 1\nrankmem_forged{x="', "back\\slash\\n", "{{ .Value }} <b>\t\x1b[2J", "学习 🙂"]
)
def test_hostile_text_stays_a_label_value(cluster, text):
    require("promtool")
    cluster.hear(rank(0, 10, job_id=text, program=text, user=text), node=text)
    [info] = cluster.series("rankmem_job_info")
    assert [info.labels[label] for label in ("job_id", "program", "user")] == [text] * 3
    assert cluster.series("rankmem_rank_allocated_bytes", node=text)
    assert not cluster.series("rankmem_forged")
    checked = subprocess.run(["promtool", "check", "metrics"], input=cluster.scrape(), capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr
