"""How a job stands, in a word and a sentence."""

import re
from typing import Literal

from msgspec import Struct

from rankmem_core.report.entry import JobEntry
from rankmem_core.report.job import JobReport, Outcome, ReportedAlert, ReportedOom, ReportedRank
from rankmem_core.report.outcome import first_fatal_oom, outcome, stuck_ooms, unknown_ooms
from rankmem_core.report.tightest import tightest_rank
from rankmem_core.wording import MIB, count, duration, size, upper_first

Level = Literal["critical", "warning", "info", "unknown", "ok"]
LEVELS: tuple[Level, ...] = ("critical", "warning", "info", "unknown", "ok")
STILL_ALIVE = "Its process is still alive, and has not got past the OOM."
END_UNKNOWN = "How its process ended is not known: it may have died of the OOM, or caught it."
_OUTCOMES: dict[Outcome, tuple[Level, str]] = {
    "running": ("ok", "No alerts"),
    "finished": ("ok", "Finished"),
    "oom": ("critical", "Out of memory"),
    "failed": ("warning", "Failed"),
    "ended": ("unknown", "Ended"),
    "unknown": ("unknown", "Not heard from"),
    "lost": ("warning", "Lost"),
}
_UNKNOWN_OOM: tuple[Level, str] = ("unknown", "OOM, end unknown")
_RISKS = {"critical": "OOM imminent", "warning": "At risk", "info": "Filling up"}
_ALERTS = {
    "RankImbalance": "Uneven ranks",
    "StageImbalance": "Uneven stages",
    "StrayContext": "Stray context",
    "ForeignProcess": "Shared GPU",
    "GpuUnused": "GPU unused",
    "JobStalled": "Stalled",
}


class Verdict(Struct, frozen=True):
    level: Level
    label: str
    sentence: str = ""
    detail: str = ""
    rank: int | None = None  # the one to look at first
    eta_seconds: float | None = None


def verdict(job: JobReport) -> Verdict:
    ending, firing, oom = outcome(job), firing_alerts(job), first_fatal_oom(job)
    if stuck := stuck_ooms(job):
        return _of_oom(*_OUTCOMES["oom"], oom if oom and oom in stuck else stuck[0], STILL_ALIVE)
    if oom and (ending == "oom" or (ending == "running" and any(alert.name == "OutOfMemory" for alert in firing))):
        return _of_oom(*_OUTCOMES["oom"], oom)
    if oom := _unknown_oom(job, ending, firing):
        return _of_oom(*(_OUTCOMES[ending] if ending == "failed" else _UNKNOWN_OOM), oom, END_UNKNOWN)
    tightest = tightest_rank(job)
    rank, room = tightest.rank if tightest else None, _room(tightest, job, past=ending != "running")
    if ending in ("unknown", "lost"):
        detail = f"These are its last known figures. {room}"
        return Verdict(*_OUTCOMES[ending], "The job's nodes have fallen silent.", detail, rank)
    if ending != "running":
        return Verdict(*_OUTCOMES[ending], f"{_how_it_ended(job, ending)} {room}", _worst_past_alert(job), rank)
    if firing:
        return _of_alert(firing[0], job, rank)
    if tightest is None or tightest.headroom_bytes is None:
        return Verdict("unknown", "Running", room, rank=rank)
    return Verdict(*_OUTCOMES["running"], f"Nothing points to an OOM. {room}", rank=rank)


def brief_verdict(entry: JobEntry) -> Verdict:
    """For a stored job in a list, whose report is not at hand."""
    level, label = _OUTCOMES[entry.outcome]
    if (rank := entry.stuck_rank) is not None:
        return Verdict(*_OUTCOMES["oom"], f"Rank {rank} ran out. {STILL_ALIVE}", rank=rank)
    if (rank := entry.unknown_oom_rank) is not None and entry.outcome in ("ended", "failed"):
        level, label = _UNKNOWN_OOM if entry.outcome == "ended" else (level, label)
        return Verdict(level, label, f"Rank {rank} ran out. {END_UNKNOWN}", rank=rank)
    if entry.outcome != "oom":
        return Verdict(level, label)
    cause = (entry.oom_cause or "unknown").replace("_", " ")
    return Verdict(level, label, f"Rank {entry.oom_rank} ran out. Cause: {cause}.", rank=entry.oom_rank)


def firing_alerts(job: JobReport) -> list[ReportedAlert]:
    """The most urgent first."""
    return sorted((alert for alert in job.alerts if alert.resolved_at is None), key=_urgency)


def _unknown_oom(job: JobReport, ending: Outcome, firing: list[ReportedAlert]) -> ReportedOom | None:
    """In a live job such an OOM counts only until its rank is restarted, and only while no alert says more."""
    ooms = unknown_ooms(job)
    if ooms and ending == "running" and all(alert.severity == "info" for alert in firing):
        gone = {rank.rank for rank in job.ranks if rank.state == "ended"}
        return next((oom for oom in ooms if oom.rank in gone), None)
    return ooms[0] if ooms and ending in ("ended", "failed") else None


def _of_oom(level: Level, label: str, oom: ReportedOom, fate: str = "") -> Verdict:
    headline = _sentence(oom.headline or f"rank {oom.rank} ran out of memory")
    return Verdict(level, label, headline, f"{fate} {oom.summary}".strip(), oom.rank)


def _of_alert(alert: ReportedAlert, job: JobReport, tightest: int | None) -> Verdict:
    gist, *rest = re.split(r"[:.] ", alert.latest_summary or alert.summary or alert.name, maxsplit=1)
    label, eta_seconds = _ALERTS.get(alert.name, alert.name), None
    if alert.name == "OomRisk":
        label = "Nearly full" if alert.cause == "capacity" else _RISKS[alert.severity]
        eta_seconds = next((rank.eta_seconds for rank in job.ranks if rank.rank == alert.rank), None)
    rank = tightest if alert.rank is None else alert.rank
    return Verdict(alert.severity, label, _sentence(gist), _sentence("".join(rest)), rank, eta_seconds)


def _room(rank: ReportedRank | None, job: JobReport, *, past: bool) -> str:
    if rank is None or rank.need_bytes is None:
        return "No rank used GPU memory." if past else "No rank has used GPU memory so far."
    was, held, had = ("was", "held", "had") if past else ("is", "holds", "has")
    if (headroom := rank.headroom_bytes) is None:
        why = "NVML gave no figures" if rank.probed else "it has no probe"
        return f"Rank {rank.rank} {held} {size(rank.need_bytes)}; {why}, so its headroom is not known."
    if len(job.ranks) == 1:
        return f"It {had} {size(headroom)} of headroom."
    if all(each.headroom_bytes is not None and each.headroom_bytes - headroom < MIB for each in job.ranks):
        return f"Each rank {had} {size(headroom)} of headroom."
    return f"Rank {rank.rank} {was} fullest, with {size(headroom)} of headroom."


def _how_it_ended(job: JobReport, ending: Outcome) -> str:
    if ending == "failed":
        return f"{count(sum(bool(rank.final_status) for rank in job.ranks), 'rank')} failed, with no fatal OOM."
    if ending == "finished":
        had_oom = first_fatal_oom(job) or unknown_ooms(job)
        return "The job finished, after an OOM and a restart." if had_oom else "The job finished."
    if ending == "oom":
        return "The job ran out of memory."
    return "The job ended with no fatal OOM, but whether it succeeded is not known."


def _worst_past_alert(job: JobReport) -> str:
    """With its time, since an alert is written in the present tense."""
    alert = min(reversed(job.alerts), key=_urgency, default=None)
    return f"After {duration(job.seconds_until(alert.fired_at))}: {alert.summary}" if alert and alert.summary else ""


def _urgency(alert: ReportedAlert) -> tuple[int, bool]:
    return LEVELS.index(alert.severity), alert.name != "OomRisk"


def _sentence(text: str) -> str:
    return f"{upper_first(text.removesuffix('.'))}." if text else ""
