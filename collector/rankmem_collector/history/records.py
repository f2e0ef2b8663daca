"""What is kept of one run of a job, and how two accounts of the same run become one."""

from dataclasses import dataclass, field, replace
from typing import Any

from rankmem_client.merging import caught_count, latest_copy
from rankmem_collector.history.outcomes import ENDINGS, ending_of, last_status, stuck_ooms, unknown_ooms
from rankmem_collector.history.timeline import Timeline
from rankmem_core.alerts.hysteresis import HISTORY_LIMIT, SEVERITIES
from rankmem_core.oom.log import KEPT_CAUGHT

Document = dict[str, Any]

# Keys of a rank.
_OF_THE_CENSUS = {"parts", "parameters", "trainable_parameters"}
_OF_THE_MOMENT = {"exit_status", "last_exit_status", "eta_seconds", "risk_cause", "risk_severity"}


@dataclass(frozen=True)
class Record:
    record_id: str
    uid: int | None
    links: frozenset[str]  # digests of its processes and of its `rankmem run`; accounts that share one are of one run
    ending: str  # running, finished, failed, ended (with no exit status), unknown (not heard from), lost (for minutes)
    as_of: float  # Unix seconds on the collector
    job: Document  # as `--report` has it; another release may have written it, so any key may be missing
    running_until: float = 0.0  # if it has not been written again by then, its collector is gone
    timeline: Timeline = field(default_factory=Timeline)

    @property
    def stem(self) -> str:
        """Its job id, less the suffix that depends on which owner a collector heard first."""
        return str(self.job.get("job_id")).partition("~")[0]

    def entry(self) -> Document:
        """Its row in a list of jobs."""
        job, ranks = self.job, self.job.get("ranks", ())
        oom = next((oom for oom in job.get("ooms", ()) if oom.get("fatal")), None)
        severities = {alert.get("severity") for alert in job.get("alerts", ())}
        return {
            "record_id": self.record_id,
            **{key: job.get(key) for key in ("job_id", "user", "program", "started_at", "ended_at", "world_size")},
            "outcome": "oom" if oom and self.ending not in ("running", "finished") else self.ending,
            "as_of": self.as_of,
            "rank_count": len(ranks),
            "steps": max(_known(ranks, "steps"), default=None),
            "peak_allocated_bytes": max(_known(ranks, "peak_allocated_bytes"), default=None),
            "headroom_bytes": min(_known(ranks, "headroom_bytes"), default=None),
            "alerts": sorted(set(_known(job.get("alerts", ()), "name"))),
            "worst_severity": next((severity for severity in reversed(SEVERITIES) if severity in severities), None),
            "oom_rank": oom and oom.get("rank"),
            "oom_cause": oom and oom.get("cause"),
            "stuck_rank": _first_rank(stuck_ooms(job)) if self.ending == "running" else None,
            "unknown_oom_rank": _first_rank(unknown_ooms(job)),
        }

    def document(self, *, with_timeline: bool) -> Document:
        timeline = {"timeline": self.timeline.document()} if with_timeline else {}
        entry = self.entry()
        return {**self.job, **{key: entry[key] for key in ("record_id", "outcome", "as_of")}, **timeline}

    def seen_at(self, now: float) -> "Record":
        """A stored record as it stands now."""
        return replace(self, ending="unknown") if self.ending == "running" and now > self.running_until else self

    def after(self, earlier: "Record | None") -> "Record":
        """With all that `earlier` knew and this does not, as after a collector's restart. Twice is harmless."""
        if earlier is None:
            return self
        old, new = earlier.job, self.job
        ooms = _ooms(old.get("ooms", ()), new.get("ooms", ()))
        job = {
            **old,
            **{key: value for key, value in new.items() if value is not None or key == "ended_at" or key not in old},
            "started_at": min(_known((old, new), "started_at"), default=None),
            "caught_ooms": caught_count((old, new), ooms),
            "ranks": _ranks(old.get("ranks", ()), new.get("ranks", ())),
            "alerts": _alerts(old.get("alerts", ()), new.get("alerts", ()), earlier.as_of),
            "ooms": _without_surplus(ooms),
        }
        timeline = earlier.timeline.joined(self.timeline).notable(job)
        ending = self.ending
        if ending in ENDINGS and (missed := _missed(old.get("ranks", ()), new.get("ranks", ()))):
            ending = max(ending, ending_of(map(last_status, missed)), key=ENDINGS.index)
        return replace(self, record_id=earlier.record_id, ending=ending, job=job, timeline=timeline)


def newest_first(entries: list[Document]) -> list[Document]:
    return sorted(entries, key=lambda entry: (entry.get("started_at") or 0, entry["record_id"]), reverse=True)


def _known(documents: Any, key: str) -> list[Any]:
    return [document[key] for document in documents if document.get(key) is not None]


def _first_rank(ooms: list[Document]) -> int | None:
    return ooms[0].get("rank") if ooms else None


def _missed(old: list[Document], new: list[Document]) -> list[Document]:
    """The ranks that were at work in the old account, and that a restarted collector never heard of."""
    numbers, processes = {rank.get("rank") for rank in new}, {(rank.get("node"), rank.get("pid")) for rank in new}
    worked = (rank for rank in old if rank.get("steps") or rank.get("peak_allocated_bytes"))
    unnumbered = (rank for rank in worked if rank.get("rank") not in numbers)
    return [rank for rank in unnumbered if not rank.get("pid") or (rank.get("node"), rank["pid"]) not in processes]


def _ranks(old: list[Document], new: list[Document]) -> list[Document]:
    ranks = {rank.get("rank"): rank | ({"state": "silent"} if rank.get("state") == "live" else {}) for rank in old}
    for rank in new:
        before = ranks.get(rank.get("rank"), {})
        # A restarted collector may have missed the census. One that hears only a process's exit knows no figure.
        unknown = _OF_THE_CENSUS if rank.get("cards") else before.keys() - _OF_THE_MOMENT
        kept = {key: value for key, value in before.items() if key in unknown and rank.get(key) in (None, [])}
        ranks[rank.get("rank")] = rank | kept
    return sorted(ranks.values(), key=lambda rank: rank.get("rank") or 0)


def _alerts(old: list[Document], new: list[Document], old_as_of: float) -> list[Document]:
    closed = (alert | {"resolved_at": alert.get("resolved_at") or old_as_of} for alert in old)
    keys = ("name", "fired_at", "severity", "rank", "cause")
    alerts = {tuple(map(alert.get, keys)): alert for alert in (*closed, *new)}
    return sorted(alerts.values(), key=lambda alert: alert.get("fired_at") or 0)[-HISTORY_LIMIT:]


def _ooms(old: list[Document], new: list[Document]) -> list[Document]:
    # The newer account's order stands, since it may correct for the nodes' clocks.
    earlier, new_ids = {oom.get("id"): oom for oom in old}, {oom.get("id") for oom in new}
    only_old = (oom for oom in old if oom.get("id") not in new_ids)
    return [*only_old, *(_oom(earlier.get(oom.get("id"), oom), oom) for oom in new)]


def _oom(old: Document, new: Document) -> Document:
    latest, trends = latest_copy(new, old), ("leak", "growth")
    # A restarted collector that is sent a fatal OOM again has none of the history that explained it.
    is_forgotten = old.get("cause") in trends and latest.get("cause") not in trends
    return old if is_forgotten and old.get("fatal") and latest.get("fatal") else latest


def _without_surplus(ooms: list[Document]) -> list[Document]:
    surplus = {id(oom) for oom in [oom for oom in ooms if oom.get("outcome") == "caught"][:-KEPT_CAUGHT]}
    return [oom for oom in ooms if id(oom) not in surplus]
