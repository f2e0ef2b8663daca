"""The alerts to push. Alertmanager identifies an alert by its labels, so anything that can change is an annotation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.job import Job
from rankmem_core.alerts.hysteresis import SEVERITIES, Alert


@dataclass(slots=True)
class OutgoingAlert:
    """Labels and annotations are built only for sending, since all alerts are checked several times a second."""

    job: Job
    alert: Alert
    starts_at: float
    configured_labels: Mapping[str, str]

    @property
    def labels(self) -> dict[str, str]:
        condition = self.alert.condition
        return {
            **self.job.owner_labels(self.configured_labels),
            "alertname": condition.name,
            "severity": condition.severity,
        }

    @property
    def annotations(self) -> dict[str, str]:
        condition = self.alert.condition
        annotations = {
            name: getattr(condition, name) for name in ("summary", "cause", "rank", "node", "gpu_uuid", "pp_stage")
        }
        annotations["eta_seconds"] = None if condition.eta_seconds is None else round(condition.eta_seconds)
        annotations["runbook"] = f"docs/alerts.md#{condition.name.lower()}"
        return {name: str(value) for name, value in annotations.items() if value is not None}


Key = tuple[Job, str, str]  # the job, and the alert's name and severity


class OutgoingAlerts:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._open: dict[Key, OutgoingAlert] = {}

    def current(self) -> dict[Key, OutgoingAlert]:
        jobs = (job for job in self._fleet.jobs() if job.alerts.firing)
        fresh = {key: each for job in jobs for key, each in self._of(job)}
        ended = self._open.keys() - fresh.keys()
        self._open = {key: self._open[key] for key in ended if _is_still_pushed(key, fresh)} | fresh
        return self._open

    def _of(self, job: Job) -> Iterator[tuple[Key, OutgoingAlert]]:
        for alert in self._fleet.active_alerts(job):
            key = job, alert.condition.name, alert.condition.severity
            outgoing = self._open.get(key) or OutgoingAlert(job, alert, alert.fired_at, self._fleet.labels)
            outgoing.alert = alert
            yield key, outgoing


def _is_still_pushed(key: Key, fresh: Mapping[Key, OutgoingAlert]) -> bool:
    """Whether to go on pushing an alert that has stopped firing."""
    job, name, severity = key
    if severity == "info":
        return False
    # A warning that "resolves" because it became critical would read as good news.
    escalated = any((job, name, higher) in fresh for higher in SEVERITIES[SEVERITIES.index(severity) + 1 :])
    # Alertmanager never announces the end of a muted alert, so OomRisk lapses with the OutOfMemory that mutes it.
    return escalated or (name == "OomRisk" and (job, "OutOfMemory", "critical") in fresh)
