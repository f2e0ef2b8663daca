"""What can be set about alerts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rankmem_core.alerts.thresholds import Thresholds

# Labels that rankmem, Prometheus or Alertmanager set themselves.
RESERVED_LABELS = {
    *("alert", "alertname", "cause", "severity", "job", "instance"),
    *("job_id", "rank", "node", "gpu_uuid", "pp_stage", "user", "account", "namespace", "program"),
}


@dataclass(frozen=True)
class AlertSettings:
    thresholds: Thresholds = field(default_factory=Thresholds)
    labels: Mapping[str, str] = field(default_factory=dict)  # on every alert and on rankmem_job_info
    alertmanagers: tuple[str, ...] = ()  # the base URL of every peer
