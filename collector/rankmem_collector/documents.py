"""A job as JSON: what `--report` writes, and what the query service and the HTTP API return."""

from typing import Any

from rankmem_collector.analysis.alerts import Alert
from rankmem_collector.analysis.ooms import Oom
from rankmem_collector.analysis.tracks import CardTrack
from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.job import Job
from rankmem_collector.state.process import Process

Document = dict[str, Any]


def job_document(job: Job, fleet: Fleet) -> Document:
    return {
        "job_id": job.job_id,
        "user": job.user or None,
        "account": job.account or None,
        "namespace": job.namespace or None,
        "program": job.program or None,
        "launcher": job.launcher or None,
        "started_at": job.started_at,
        "ended_at": job.ended_at,
        "ranks": [_rank(process, fleet) for process in job.roster.notable()],
        "world_size": job.roster.world_size,
        "alerts": [_alert(alert) for alert in job.alerts.history],
        "ooms": [_oom(oom) for oom in job.ooms.in_order()],
        "caught_ooms": job.ooms.counts["caught"],
    }


def _rank(process: Process, fleet: Fleet) -> Document:
    track = process.track
    return {
        "rank": track.rank,
        "node": track.node,
        "pid": process.pid,
        "state": "ended" if track.ended else "silent" if fleet.is_silent(track.node) else "live",
        "exit_status": process.exit_status,
        "probed": not track.unprobed,
        "pp_stage": track.stage,
        "coordinates": {axis: index for axis, (index, _) in track.coordinates.items()},
        "steps": track.steps,
        "host_bytes": track.host and track.host.used_bytes,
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


def _oom(oom: Oom) -> Document:
    figures, diagnosis = oom.figures, oom.diagnosis
    return {
        "id": oom.id,
        "rank": oom.rank.rank,
        "node": oom.rank.node,
        "gpu_uuid": oom.card and oom.card.gpu_uuid,
        "gpu_index": oom.card and oom.card.gpu_index,
        "at": oom.at,
        "step": oom.step + 1,
        "outcome": oom.outcome,
        "fatal": oom.outcome == "fatal",
        "cause": diagnosis.cause,
        "summary": diagnosis.summary,
        "evidence": list(diagnosis.evidence),
        "advice": list(diagnosis.advice),
        "requested_bytes": figures.requested_bytes,
        "needed_bytes": diagnosis.needed_bytes,
        "total_bytes": figures.total_bytes,
        "free_bytes": figures.free_bytes,
        "allocated_bytes": figures.allocated_bytes,
        "reserved_bytes": figures.reserved_bytes,
    }
