"""What can be set about alerts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rankmem_collector.analysis.thresholds import Thresholds

# Those that rankmem, Prometheus or Alertmanager set themselves.
RESERVED_LABELS = frozenset(
    ["account", "alert", "alertname", "cause", "gpu_uuid", "instance", "job", "job_id", "namespace", "node", "pp_stage", "program", "rank", "severity", "user"]
)


@dataclass(frozen=True)
class AlertSettings:
    thresholds: Thresholds = field(default_factory=Thresholds)
    labels: Mapping[str, str] = field(default_factory=dict)  # on every alert and on rankmem_job_info
    alertmanagers: tuple[str, ...] = ()  # the base URL of every peer
