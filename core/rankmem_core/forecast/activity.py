"""When a rank last did any work."""


class Activity:
    """Watches counters that move only when the rank works, to tell a stall from a slow step."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds  # when a counter last moved
        self.longest_pause_seconds = 0.0  # of the pauses that have ended, since the first step
        self._counters: tuple[int, ...] = (0,)  # the step count comes first

    def add(self, seconds: float, steps: int, *counters: int) -> None:
        if (steps, *counters) != self._counters:
            if self._counters[0]:
                self.longest_pause_seconds = max(self.longest_pause_seconds, seconds - self.seconds)
            self.seconds, self._counters = seconds, (steps, *counters)
