"""Verdicts and stacked bars, which the page and top share."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmem_core.report.job import ReportedRank
from rankmem_core.report.stack import stack
from rankmem_core.report.verdict import verdict
from support.reports import from_json

GIB = 1 << 30
SIZES = st.integers(0, 40 * GIB)
FATAL = {"id": "oom", "at": 8.0, "step": 9, "outcome": "fatal", "fatal": True}
OOM = FATAL | {"rank": 1, "first": True, "headline": "rank 1 ran out of memory in step 9", "summary": "Why."}


def rank(number, headroom_gib=10, **others):
    sizes = {"peak_allocated_bytes": 20 * GIB, "headroom_bytes": headroom_gib and headroom_gib * GIB}
    return {"rank": number, "state": "live", "probed": True, **sizes, **others}


def alert(name, severity, summary="rank 1 is odd: very.", **others):
    return {"name": name, "severity": severity, "rank": 1, "summary": summary, "fired_at": 1.0, **others}


def ended(*statuses, **job):
    ranks = [rank(number, 10 - number, state="ended", exit_status=status) for number, status in enumerate(statuses)]
    return {"ranks": ranks, "ended_at": 9.0, **job}


LIVE = {"ranks": [rank(0), rank(1, 4)]}
CALM = "Nothing points to an OOM. Rank 1 is fullest, with 4.0 GiB of headroom."


@pytest.mark.parametrize(
    ("job", "level", "label", "sentence"),
    [
        (LIVE, "ok", "No alerts", CALM),
        (LIVE | {"alerts": [alert("OomRisk", "critical", resolved_at=5.0)]}, "ok", "No alerts", CALM),
        (LIVE | {"ooms": [OOM]}, "ok", "No alerts", CALM),  # it was restarted long ago
        (LIVE | {"ooms": [OOM], "alerts": [alert("OutOfMemory", "critical")]}, "critical", "Out of memory", "step 9."),
        (
            LIVE | {"alerts": [alert("RankImbalance", "warning"), alert("OomRisk", "warning")]},
            "warning",
            "At risk",
            "odd.",
        ),
        (LIVE | {"alerts": [alert("OomRisk", "info", cause="capacity")]}, "info", "Nearly full", "Rank 1 is odd."),
        (LIVE | {"outcome": "unknown"}, "unknown", "Not heard from", "fallen silent."),
        ({"ranks": [rank(0), rank(1)]}, "ok", "No alerts", "Each rank has 10.0 GiB of headroom."),
        ({"ranks": [rank(0), rank(1, None, probed=False)]}, "ok", "No alerts", "Rank 0 is fullest, with 10.0 GiB"),
        ({"ranks": [rank(0, None, probed=False)]}, "unknown", "Running", "no probe, so its headroom is not known."),
        ({"ranks": [{"rank": 0, "state": "live"}]}, "unknown", "Running", "No rank has used GPU memory so far."),
        (ended(0, 0), "ok", "Finished", "The job finished. Rank 1 was fullest, with 9.0 GiB of headroom."),
        (ended(0, 0, ooms=[OOM]), "ok", "Finished", "after an OOM and a restart."),
        (ended(0, 1, ooms=[OOM | {"fatal": False}]), "warning", "Failed", "1 rank failed, with no fatal OOM."),
        (ended(-15, 1, ooms=[FATAL | {"rank": 0}, OOM]), "critical", "Out of memory", "Rank 1 ran out"),
        (ended(0, None), "unknown", "Ended", "The job ended"),
    ],
)
def test_the_verdict(job, level, label, sentence):
    said = verdict(from_json(job))
    assert (said.level, said.label) == (level, label) and sentence in said.sentence


@given(SIZES, SIZES, SIZES, st.lists(st.none() | SIZES, min_size=4, max_size=4), st.none() | SIZES, st.booleans())
def test_a_stack_is_the_whole_gpu_and_shows_the_headroom(peak, headroom, reserved, others, weights, has_ended):
    figures = {
        "state": "ended" if has_ended else "live",
        "total_bytes": 80 * GIB,
        "peak_allocated_bytes": peak if has_ended else 2 * peak,
        "recent_peak_bytes": peak // 2 if has_ended else peak,
        "headroom_bytes": headroom,
        "reserved_bytes": reserved,
        "parts": {"weights_bytes": weights, "activations_bytes": GIB} if weights else None,
        **dict(zip(("non_torch_bytes", "stray_bytes", "sibling_bytes", "other_bytes"), others, strict=True)),
    }
    parts = stack(from_json(figures | {"rank": 0}, ReportedRank))
    assert sum(parts.values()) == 80 * GIB and min(parts.values()) > 0
    assert parts.get("cached_bytes", 0) + parts.get("free_bytes", 0) == headroom
    assert sum(parts.get(f"{name}_bytes", 0) for name in ("tensors", "weights", "activations")) == peak


def test_what_a_rank_cannot_have_or_cannot_see_is_never_called_free():
    gpu = {"total_bytes": 40 * GIB, "other_bytes": 5 * GIB}
    capped = stack(from_json(rank(0, 4, cap_bytes=24 * GIB, **gpu), ReportedRank))
    assert capped == {
        "tensors_bytes": 20 * GIB,
        "free_bytes": 4 * GIB,
        "capped_bytes": 11 * GIB,
        "other_bytes": 5 * GIB,
    }
    unprobed = stack(ReportedRank(0, process_bytes=20 * GIB, **gpu))
    assert unprobed == {"process_bytes": 20 * GIB, "other_bytes": 5 * GIB, "unknown_bytes": 15 * GIB}
