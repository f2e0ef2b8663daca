"""How a job stands, in a word and a sentence. Another release may have stored the job, so any key may be missing."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from rankmem_collector.history.outcomes import ending_of, last_status, stuck_ooms, unknown_ooms
from rankmem_collector.history.records import Document
from rankmem_collector.web.stacks import fullest_rank, need_bytes
from rankmem_core.wording import MIB, count, duration, size, upper_first

Level = Literal["critical", "warning", "info", "unknown", "ok"]
LEVELS: tuple[Level, ...] = ("critical", "warning", "info", "unknown", "ok")
STILL_ALIVE = "Its process is still alive, and has not got past the OOM."
END_UNKNOWN = "How its process ended is not known: it may have died of the OOM, or caught it."
_OUTCOMES: dict[str, tuple[Level, str]] = {
    "running": ("ok", "No alerts"),
    "finished": ("ok", "Finished"),
    "oom": ("critical", "Out of memory"),
    "failed": ("warning", "Failed"),
    "ended": ("unknown", "Ended"),
    "unknown": ("unknown", "Not heard from"),
    "lost": ("warning", "Lost"),
}
_UNKNOWN_OOM: tuple[Level, str] = ("unknown", "OOM, end unknown")
_RISKS = {"critical": "OOM imminent", "warning": "At risk"}
_ALERTS = {
    "RankImbalance": "Uneven ranks",
    "StageImbalance": "Uneven stages",
    "StrayContext": "Stray context",
    "ForeignProcess": "Shared card",
    "GpuUnused": "GPU unused",
    "JobStalled": "Stalled",
}


@dataclass(frozen=True)
class Verdict:
    level: Level
    label: str
    sentence: str = ""
    detail: str = ""
    rank: int | None = None  # the one to look at first
    eta_seconds: float | None = None


def verdict(job: Document) -> Verdict:
    ending = outcome(job)
    firing = sorted(firing_alerts(job), key=_loudness)
    oom = _first_oom(job)
    if stuck := stuck_ooms(job):
        return _of_oom(*_OUTCOMES["oom"], oom if oom in stuck else stuck[0], STILL_ALIVE)
    if oom and (ending == "oom" or (ending == "running" and any(a.get("name") == "OutOfMemory" for a in firing))):
        return _of_oom(*_OUTCOMES["oom"], oom)
    if oom := _unknown_oom(job, ending, firing):
        return _of_oom(*(_OUTCOMES[ending] if ending == "failed" else _UNKNOWN_OOM), oom, END_UNKNOWN)
    fullest = fullest_rank(job)
    if ending == "running":
        return _of_running(job, fullest, firing)
    level, label = _OUTCOMES[ending]
    if ending in ("unknown", "lost"):
        detail = f"These are its last known figures. {_room(fullest, job, past=True)}"
        return Verdict(level, label, "The job's nodes have fallen silent.", detail, fullest.get("rank"))
    sentence = f"{_how_it_ended(job, ending)} {_room(fullest, job, past=True)}"
    return Verdict(level, label, sentence.strip(), _recalled(job), fullest.get("rank"))


def brief_verdict(entry: Document) -> Verdict:
    """For a row of history, which has less to go on."""
    level, label = _OUTCOMES.get(entry.get("outcome") or "", _OUTCOMES["unknown"])
    if (rank := entry.get("stuck_rank")) is not None:
        return Verdict(*_OUTCOMES["oom"], f"Rank {rank} ran out. {STILL_ALIVE}", rank=rank)
    rank = entry.get("unknown_oom_rank")
    if rank is not None and entry.get("outcome") in ("ended", "failed"):
        level, label = _UNKNOWN_OOM if entry["outcome"] == "ended" else (level, label)
        return Verdict(level, label, f"Rank {rank} ran out. {END_UNKNOWN}", rank=rank)
    if entry.get("outcome") != "oom":
        return Verdict(level, label)
    cause = str(entry.get("oom_cause") or "unknown").replace("_", " ")
    return Verdict(level, label, f"Rank {entry.get('oom_rank')} ran out. Cause: {cause}.", rank=entry.get("oom_rank"))


def by_risk(row: Document) -> tuple[object, ...]:
    """Sorts rows that have a verdict: live jobs by level, time left and headroom, and then the rest, newest first."""
    said, newness = row["verdict"], -(row.get("started_at") or 0)
    if row.get("outcome") != "running":
        return 1, newness
    eta, headroom = (math.inf if each is None else each for each in (said["eta_seconds"], row.get("headroom_bytes")))
    return 0, LEVELS.index(said["level"]), eta, headroom, newness


def outcome(job: Document) -> str:
    """A record says; a job straight from a collector's memory does not."""
    if job.get("outcome") in _OUTCOMES:
        return str(job["outcome"])
    ranks = job.get("ranks") or ()
    if job.get("ended_at") is None:
        return "running" if any(rank.get("state") == "live" for rank in ranks) else "unknown"
    ending = ending_of(map(last_status, ranks))
    return "oom" if ending != "finished" and _first_oom(job) else ending


def _first_oom(job: Document) -> Document | None:
    fatal = [oom for oom in job.get("ooms") or () if oom.get("fatal")]
    return min(fatal, key=lambda oom: not oom.get("first"), default=None)


def _unknown_oom(job: Document, ending: str, firing: list[Document]) -> Document | None:
    """A live job is judged by it only until its rank is restarted, and only while no alert says more."""
    ooms = unknown_ooms(job)
    if ooms and ending == "running" and not any(_level(alert) != "info" for alert in firing):
        gone = {rank.get("rank") for rank in job.get("ranks") or () if rank.get("state") == "ended"}
        return next((oom for oom in ooms if oom.get("rank") in gone), None)
    return ooms[0] if ooms and ending in ("ended", "failed") else None


def _of_oom(level: Level, label: str, oom: Document, since: str = "") -> Verdict:
    headline = _sentence(oom.get("headline") or f"rank {oom.get('rank')} ran out of memory")
    return Verdict(level, label, headline, f"{since} {oom.get('summary') or ''}".strip(), oom.get("rank"))


def firing_alerts(job: Document) -> list[Document]:
    return [alert for alert in job.get("alerts") or () if alert.get("resolved_at") is None]


def _of_running(job: Document, fullest: Document, firing: list[Document]) -> Verdict:
    if not firing:
        if fullest.get("headroom_bytes") is None:
            return Verdict("unknown", "Running", _room(fullest, job, past=False), rank=fullest.get("rank"))
        sentence = f"Nothing points to an OOM. {_room(fullest, job, past=False)}"
        return Verdict(*_OUTCOMES["running"], sentence, rank=fullest.get("rank"))
    alert = firing[0]
    name, rank = str(alert.get("name")), alert.get("rank")
    gist, *rest = re.split(r"[:.] ", alert.get("latest_summary") or alert.get("summary") or name, maxsplit=1)
    etas = (each.get("eta_seconds") for each in job.get("ranks") or () if each.get("rank") == rank)
    return Verdict(
        _level(alert),
        _label(alert),
        _sentence(gist),
        _sentence("".join(rest)),
        fullest.get("rank") if rank is None else rank,
        next(etas, None) if name == "OomRisk" else None,
    )


def _room(rank: Document, job: Document, *, past: bool) -> str:
    need, headroom = need_bytes(rank), rank.get("headroom_bytes")
    if need is None:
        return "No rank used GPU memory." if past else "No rank has used GPU memory so far."
    was, held, had = ("was", "held", "had") if past else ("is", "holds", "has")
    who = f"Rank {rank.get('rank')}"
    if headroom is None:
        why = "NVML gave no figures" if rank.get("probed") else "it has no probe"
        return f"{who} {held} {size(need)}; {why}, so its headroom is not known."
    if len(job["ranks"]) == 1:
        return f"It {had} {size(headroom)} of headroom."
    if all(each.get("headroom_bytes") is not None and each["headroom_bytes"] - headroom < MIB for each in job["ranks"]):
        return f"Each rank {had} {size(headroom)} of headroom."
    return f"{who} {was} fullest, with {size(headroom)} of headroom."


def _how_it_ended(job: Document, ending: str) -> str:
    if ending == "failed":
        failed = sum(bool(last_status(rank)) for rank in job.get("ranks") or ())
        return f"{count(failed, 'rank')} failed, with no fatal OOM."
    if ending == "finished":
        had_oom = _first_oom(job) or unknown_ooms(job)
        return "The job finished, after an OOM and a restart." if had_oom else "The job finished."
    if ending == "oom":
        return "The job ran out of memory."
    return "The job ended with no fatal OOM, but whether it succeeded is not known."


def _recalled(job: Document) -> str:
    """Its loudest alert, dated, since that was written in the present tense."""
    alert = min(reversed(job.get("alerts") or ()), key=_loudness, default=None)
    if alert is None or not alert.get("summary"):
        return ""
    after = max(0, (alert.get("fired_at") or 0) - (job.get("started_at") or 0))
    return f"After {duration(after)}: {alert['summary']}"


def _label(alert: Document) -> str:
    name = str(alert.get("name"))
    if name != "OomRisk":
        return _ALERTS.get(name, name)
    return "Nearly full" if alert.get("cause") == "capacity" else _RISKS.get(_level(alert), "Filling up")


def _level(alert: Document) -> Level:
    return next((level for level in LEVELS if level == alert.get("severity")), "info")


def _loudness(alert: Document) -> tuple[int, bool]:
    return LEVELS.index(_level(alert)), alert.get("name") != "OomRisk"


def _sentence(text: str) -> str:
    return f"{upper_first(text.removesuffix('.'))}." if text else ""
