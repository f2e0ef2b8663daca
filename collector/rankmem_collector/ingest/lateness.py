"""Tells when the collector has fallen behind its agents."""

LATE_SECONDS = 1.5  # an OOM waits as long as any other report, and should page within two seconds
LATEST_SHARE = 1 / 256  # of the running mean, so it speaks for the last few hundred reports


class Lateness:
    """Of all streams together. One whose node's clock has slipped looks late for hours, and that is not overload."""

    def __init__(self) -> None:
        self._mean_seconds = 0.0

    def add(self, waited_seconds: float) -> bool:
        """Returns whether this report is late, at a time when most are."""
        self._mean_seconds += LATEST_SHARE * (min(waited_seconds, LATE_SECONDS) - self._mean_seconds)
        return waited_seconds >= LATE_SECONDS and self._mean_seconds >= LATE_SECONDS / 2
