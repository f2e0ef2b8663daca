"""A job as JSON: what `--report` writes, and what the query service and the HTTP API return."""

from dataclasses import asdict, replace
from typing import Any

from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.job import Job
from rankmem_collector.state.process import Process
from rankmem_core.alerts.hysteresis import Alert
from rankmem_core.alerts.risk import risks
from rankmem_core.forecast.samples import Source
from rankmem_core.forecast.tracks import CardTrack
from rankmem_core.oom.breakdown import Breakdown
from rankmem_core.oom.log import Aftermath, Oom, headline
from rankmem_core.oom.memory_model import card_breakdown

Document = dict[str, Any]


def job_document(job: Job, fleet: Fleet, ranks: list[Document] | None = None) -> Document:
    """`ranks` are its ranks' documents, if they were made beforehand."""
    processes, firsts = job.roster.notable(), job.ooms.firsts()
    return {
        "job_id": job.job_id,
        "user": job.user or None,
        "account": job.account or None,
        "namespace": job.namespace or None,
        "program": job.program or None,
        "launcher": job.launcher or None,
        "started_at": job.started_at,
        "ended_at": job.ended_at,
        "ranks": [rank_document(process, job, fleet) for process in processes] if ranks is None else ranks,
        "world_size": job.roster.world_size,
        "alerts": [_alert(alert) for alert in job.alerts.history],
        "ooms": [_oom(oom, firsts.get(oom)) for oom in job.ooms.in_order()],
        "caught_ooms": job.ooms.counts["caught"],
        "settings": _settings([breakdown for process in processes if (breakdown := process.latest_breakdown)]),
    }


def _settings(breakdowns: list[Breakdown]) -> Document:
    """The first rank's, with the trainable share of them all: pipeline stages differ in that."""
    if not breakdowns:
        return {}
    parameters = sum(breakdown.parameters for breakdown in breakdowns)
    trainable = sum(breakdown.trainable_parameters for breakdown in breakdowns)
    return replace(breakdowns[0], parameters=parameters, trainable_parameters=trainable).settings_in_effect()


def rank_document(process: Process, job: Job, fleet: Fleet) -> Document:
    track, breakdown = process.track, process.latest_breakdown
    is_heard = not track.ended and not fleet.is_silent(track.node)
    risk = max(risks(track, fleet.thresholds), key=lambda each: each.urgency, default=None) if is_heard else None
    return {
        "rank": track.rank,
        "node": track.node,
        "pid": process.pid,
        "state": "ended" if track.ended else "silent" if fleet.is_silent(track.node) else "live",
        "exit_status": track.exit_status,
        "last_exit_status": job.roster.last_exit_status(process),
        "probed": track.source is Source.PROBE,
        "hook_faults": None if track.source is Source.NVML else [asdict(fault) for fault in process.hook_faults],
        "pp_stage": track.stage,
        "coordinates": {axis: index for axis, (index, _) in track.coordinates.items()},
        "steps": track.steps,
        "host_bytes": track.host and track.host.used_bytes,
        "eta_seconds": risk and risk.eta_seconds,
        "risk_cause": risk and risk.cause,
        "risk_severity": risk and risk.severity,
        "parts": process.parts,
        "parameters": breakdown and breakdown.parameters,
        "trainable_parameters": breakdown and breakdown.trainable_parameters,
        **_card(track.tightest, track.ended),
        "cards": [_card(card, track.ended) for card in track.cards.values()],
    }


def _card(card: CardTrack | None, ended: bool) -> Document:
    latest = card.latest if card else None
    allocator = latest.allocator if latest else None
    return {
        "gpu_uuid": card and card.gpu_uuid,
        "gpu_index": card and card.gpu_index,
        "total_bytes": latest and latest.total_bytes,
        "allocated_bytes": allocator and allocator.allocated_bytes,
        "reserved_bytes": allocator and allocator.reserved_bytes,
        "peak_allocated_bytes": allocator and allocator.peak_allocated_bytes,
        "recent_peak_bytes": card and card.recent_peak_bytes,
        "cached_bytes": card and card.cached_bytes,
        "non_torch_bytes": latest and latest.non_torch_bytes,
        "process_bytes": latest and latest.process_bytes,
        "stray_bytes": latest and latest.stray_bytes,
        "other_bytes": latest and latest.other_bytes,
        "sibling_bytes": latest and latest.sibling_bytes,
        "limit_bytes": card and card.limit_bytes,
        "cap_bytes": allocator and allocator.cap_bytes,
        "headroom_bytes": card and (card.least_headroom_bytes if ended else card.headroom_bytes),
        "retries": allocator and allocator.retries,
    }


def _alert(alert: Alert) -> Document:
    condition = alert.condition
    return {
        "name": condition.name,
        "severity": condition.severity,
        "rank": condition.rank,
        "cause": condition.cause,
        "fired_at": alert.fired_at,
        "resolved_at": alert.resolved_at,
        "summary": alert.first_summary,
        "latest_summary": condition.summary,
    }


def _oom(oom: Oom, aftermath: Aftermath | None) -> Document:
    context, diagnosis, account = oom.context, oom.diagnosis, card_breakdown(oom.context)
    return {
        "id": oom.id,
        "rank": oom.rank.rank,
        "node": oom.rank.node,
        "pid": oom.pid,
        "gpu_uuid": oom.card and oom.card.gpu_uuid,
        "gpu_index": oom.card and oom.card.gpu_index,
        "at": oom.at,
        "step": context.steps + 1,
        "phase": context.phase,
        "line": context.line and asdict(context.line),
        "source": "host" if context.kill == "oom_killer" else None if context.kill else context.source,
        "first": aftermath is not None,
        "ran_out_afterwards": sorted(aftermath.ran_out) if aftermath else [],
        "died_afterwards": sorted(aftermath.died) if aftermath else [],
        "outcome": oom.outcome,
        "settled_at": oom.settled_at,
        "fatal": oom.outcome == "fatal",
        "cause": diagnosis.cause.value,
        "headline": headline(oom),
        "summary": diagnosis.summary,
        "evidence": list(diagnosis.evidence),
        "unknowns": list(diagnosis.unknowns),
        "advice": list(diagnosis.advice),
        "requested_bytes": context.requested_bytes,
        "needed_bytes": diagnosis.needed_bytes,
        "total_bytes": context.total_bytes,
        "free_bytes": context.free_bytes,
        "allocated_bytes": context.allocated_bytes,
        "reserved_bytes": context.reserved_bytes,
        "card_bytes": account and sum(account.values()),
        "account": account,
        "largest_free_bytes": context.largest_free_bytes,
        "piles": [asdict(group) for group in context.tensors.groups] if context.tensors else [],
        "others": [asdict(other) for other in context.others],
        "settings": context.latest_breakdown.settings_in_effect() if context.latest_breakdown else {},
        "snapshot": context.snapshot,
    }
