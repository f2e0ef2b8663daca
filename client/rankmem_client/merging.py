"""Makes one answer of several collectors' answers, in which each run of a job, alert and OOM comes once."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from rankmem_proto.v1.query_pb2 import JobsReply, RecordReply, RecordsReply

Document = dict[str, Any]


def merged(request: Any, replies: Sequence[Any], failures: Sequence[str]) -> Any:
    """`failures` say why some collectors gave no reply."""
    first = replies[0]
    if len(replies) == 1 and not failures:
        return first
    problem = "; ".join(dict.fromkeys(filter(None, [*(getattr(each, "problem", "") for each in replies), *failures])))
    if isinstance(first, JobsReply):
        return JobsReply(jobs=[json.dumps(_joined(run)) for run in _runs(each.jobs for each in replies)])
    if isinstance(first, RecordsReply):
        entries = [max(run, key=_worth) for run in _runs(each.entries for each in replies)]
        entries.sort(key=lambda entry: (_start(entry), entry["record_id"]), reverse=True)
        return RecordsReply(entries=map(json.dumps, entries[: request.limit or None]), problem=problem)
    if isinstance(first, RecordReply):
        accounts = [json.loads(each.job) for each in replies if each.job]
        return RecordReply(job=json.dumps(_joined(accounts)) if accounts else "", problem=problem)
    return first


def latest_copy(preferred: Document, other: Document) -> Document:
    """Of two copies of an OOM, the one with its agent's later word. An outcome can change."""

    def lateness(oom: Document) -> tuple[bool, float, bool]:
        return oom.get("outcome") != "pending", oom.get("settled_at") or 0.0, oom.get("outcome") != "unknown"

    return max(preferred, other, key=lateness)


def caught_count(accounts: Iterable[Document], ooms: Iterable[Document]) -> int:
    """The most that any account counts, once each is corrected by `ooms`, the latest copies of all that they list."""
    caught = {oom.get("id") for oom in ooms if oom.get("outcome") == "caught"}

    def corrected(account: Document) -> int:
        changes = ((oom.get("id") in caught) - (oom.get("outcome") == "caught") for oom in account.get("ooms", ()))
        return int((account.get("caught_ooms") or 0) + sum(changes))

    return max(len(caught), *map(corrected, accounts))


def _runs(answers: Iterable[Iterable[str]]) -> list[list[Document]]:
    """Groups the accounts of each run. Replicas need not agree on a record's id, or on when they first heard of it."""
    by_name: dict[object, list[dict[int, Document]]] = {}
    for collector, answer in enumerate(answers):
        for account in sorted(map(json.loads, answer), key=_start):
            # The suffix depends on which of two owners a collector heard first.
            runs = by_name.setdefault((str(account.get("job_id")).partition("~")[0], account.get("user")), [])
            free = [run for run in runs if collector not in run]
            same = (run for test in (_is_twin, _overlap) for run in free if any(test(account, x) for x in run.values()))
            if (run := next(same, None)) is None:
                runs.append(run := {})
            run[collector] = account
    return [list(run.values()) for runs in by_name.values() for run in runs]


def _is_twin(one: Document, other: Document) -> bool:
    return any(one.get(key) and one.get(key) == other.get(key) for key in ("record_id", "started_at"))


def _overlap(one: Document, other: Document) -> bool:
    return _start(one) <= _end(other) and _start(other) <= _end(one)


def _start(account: Document) -> float:
    return account.get("started_at") or 0.0


def _end(account: Document) -> float:
    return account.get("ended_at") or (account.get("outcome") != "running" and account.get("as_of")) or math.inf


def _worth(account: Document) -> tuple[object, ...]:
    """Greatest for the replica that has heard the latest of the run, and then the most."""
    ranks = account.get("ranks", ())
    is_heard = account.get("outcome") == "running" or any(rank.get("state") == "live" for rank in ranks)
    steps = max((rank.get("steps") or 0 for rank in ranks), default=account.get("steps") or 0)
    has_ended = account.get("ended_at") is not None
    # Steps come first, since a collector that a job was moved away from takes that for its end.
    return steps if has_ended or is_heard else -1, has_ended, is_heard, -_start(account)


def _joined(accounts: list[Document]) -> Document:
    """The best account, with the OOMs and alerts that only the others have."""
    best, *others = sorted(accounts, key=_worth, reverse=True)
    ooms = {oom.get("id"): oom for oom in best.get("ooms", ())}
    alerts, known_ooms = list(best.get("alerts", ())), len(ooms)
    for other in others:
        for oom in other.get("ooms", ()):
            ooms[oom.get("id")] = latest_copy(ooms.get(oom.get("id"), oom), oom)
        kinds = set(map(_kind, alerts))
        alerts += [alert for alert in other.get("alerts", ()) if _kind(alert) not in kinds]
    # One collector's order stands where it can, since it corrects for the nodes' clocks.
    in_order = sorted(ooms.values(), key=lambda oom: oom.get("at") or 0) if len(ooms) > known_ooms else ooms.values()
    return best | {
        "started_at": min(map(_start, accounts)) or None,
        "alerts": sorted(alerts, key=lambda alert: alert.get("fired_at") or 0),
        "ooms": list(in_order),
        "caught_ooms": caught_count(accounts, ooms.values()),
    }


def _kind(alert: Document) -> tuple[object, object]:
    return alert.get("name"), alert.get("severity")
