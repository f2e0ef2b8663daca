"""Which alerts are active, and whose they are. Metrics and the push to Alertmanager both use this."""

from collections.abc import Mapping

from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.job import Job
from rankmem_core.alerts.hysteresis import Alert


def active_alerts(job: Job, fleet: Fleet) -> list[Alert]:
    """The job's firing alerts, less those about a silent node, which may be stale. An OOM there still counts."""
    return [
        alert
        for name, alert in job.alerts.firing.items()
        if name == "OutOfMemory" or not (alert.condition.node and fleet.is_silent(alert.condition.node))
    ]


def owner_labels(job: Job, configured: Mapping[str, str]) -> dict[str, str]:
    labels = {**configured, "job_id": job.job_id, "user": job.user, "account": job.account, "namespace": job.namespace}
    return {name: value for name, value in labels.items() if value}
