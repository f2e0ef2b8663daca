"""The alerts as Alertmanager should see them. It knows an alert by its labels, so what can change is an annotation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rankmem_collector.alerting.standing import owner_labels, standing_alerts
from rankmem_collector.analysis.alerts import SEVERITIES, Alert
from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.job import Job


@dataclass(frozen=True)
class Notice:
    labels: dict[str, str]
    annotations: dict[str, str]
    starts_at: float


Key = tuple[Job, str, str]  # with the alert's name and severity


class Notices:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._open: dict[Key, Notice] = {}

    def current(self) -> dict[Key, Notice]:
        jobs = (job for job in self._fleet.jobs() if job.alerts.firing)
        fresh = {key: notice for job in jobs for key, notice in self._of(job)}
        self._open = {key: notice for key, notice in self._open.items() if _outlasts_its_alert(key, fresh)} | fresh
        return self._open

    def _of(self, job: Job) -> Iterator[tuple[Key, Notice]]:
        for alert in standing_alerts(job, self._fleet):
            name, severity = alert.condition.name, alert.condition.severity
            earlier = self._open.get((job, name, severity))
            labels = {**owner_labels(job, self._fleet.labels), "alertname": name, "severity": severity}
            yield (
                (job, name, severity),
                Notice(labels, _annotations(alert), earlier.starts_at if earlier else alert.fired_at),
            )


def _outlasts_its_alert(key: Key, fresh: Mapping[Key, Notice]) -> bool:
    job, name, severity = key
    if severity == "info":
        return False
    # A warning that "resolves" because it became critical would read as good news.
    escalated = any((job, name, louder) in fresh for louder in SEVERITIES[SEVERITIES.index(severity) + 1 :])
    # Alertmanager never announces the end of a muted alert, so OomRisk lapses with the OutOfMemory that mutes it.
    return escalated or (name == "OomRisk" and (job, "OutOfMemory", "critical") in fresh)


def _annotations(alert: Alert) -> dict[str, str]:
    condition = alert.condition
    annotations = {
        name: getattr(condition, name) for name in ("summary", "cause", "rank", "node", "gpu_uuid", "pp_stage")
    }
    annotations["eta_seconds"] = None if condition.eta_seconds is None else round(condition.eta_seconds)
    annotations["runbook"] = f"docs/alerts.md#{condition.name.lower()}"
    return {name: str(value) for name, value in annotations.items() if value is not None}
