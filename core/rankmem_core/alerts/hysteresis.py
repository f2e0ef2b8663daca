"""Hysteresis: turns what holds at each moment into alerts that neither flap nor fire on one odd sample."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rankmem_core.alerts.thresholds import Thresholds

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
HISTORY_LIMIT = 1000


@dataclass(frozen=True)
class Condition:
    name: str
    severity: Severity
    summary: str
    cause: str = "unknown"
    rank: int | None = None
    node: str | None = None
    gpu_uuid: str | None = None
    pp_stage: int | None = None
    eta_seconds: float | None = None
    proven: bool = False  # its rule has already seen it last, so it fires at once

    @property
    def loudness(self) -> int:
        return SEVERITIES.index(self.severity)

    @property
    def gist(self) -> tuple[str, int | None, str]:
        return self.severity, self.rank, self.cause


@dataclass
class Alert:
    condition: Condition  # kept current while the alert fires
    fired_at: float  # Unix seconds, as is resolved_at
    first_summary: str
    resolved_at: float | None = None


class AlertBook:
    """A job's alerts: at most one of each name fires at a time."""

    def __init__(self, thresholds: Thresholds) -> None:
        self.firing: dict[str, Alert] = {}
        self.history: deque[Alert] = deque(maxlen=HISTORY_LIMIT)
        self._thresholds = thresholds
        self._announced: set[str] = set()
        self._waiting: dict[str, tuple[int, float]] = {}  # how a condition differs from what fires, and since when

    def update(self, conditions: Iterable[Condition], seconds: float, at: float) -> None:
        """`seconds` is sample time and decides; `at` is wall time and only labels."""
        holding = {condition.name: condition for condition in conditions}
        for name in sorted({*holding, *self.firing, *self._waiting} - self._announced):
            condition, alert = holding.get(name), self.firing.get(name)
            if (condition and condition.gist) == (alert and alert.condition.gist):
                self._waiting.pop(name, None)
                if alert and condition:
                    alert.condition = condition
            elif self._has_lasted(name, condition, alert, seconds):
                self.resolve(name, at)
                if condition is not None:
                    self._fire(condition, at)

    def announce(self, condition: Condition, at: float) -> None:
        """For an event, which needs no waiting and fires until it is resolved by name."""
        self._announced.add(condition.name)
        alert = self.firing.get(condition.name)
        if alert is not None and alert.condition.gist == condition.gist:
            alert.condition = condition
        else:
            self.resolve(condition.name, at)
            self._fire(condition, at)

    def resolve_conditions(self, at: float) -> None:
        for name in {*self.firing, *self._waiting} - self._announced:
            self.resolve(name, at)

    def resolve(self, name: str, at: float) -> None:
        self._waiting.pop(name, None)
        if alert := self.firing.pop(name, None):
            alert.resolved_at = at

    def _fire(self, condition: Condition, at: float) -> None:
        self.firing[condition.name] = Alert(condition, at, condition.summary)
        self.history.append(self.firing[condition.name])

    def _has_lasted(self, name: str, condition: Condition | None, alert: Alert | None, seconds: float) -> bool:
        rise = (condition.loudness if condition else -1) - (alert.condition.loudness if alert else -1)
        direction = (rise > 0) - (rise < 0)
        if self._waiting.get(name, (None,))[0] != direction:
            self._waiting[name] = direction, seconds
        if direction > 0 and condition and condition.proven:
            return True
        wait = self._thresholds.clear_after_seconds if direction < 0 else self._thresholds.fire_after_seconds
        return seconds - self._waiting[name][1] >= wait
