"""When a rank last did any work."""


class Activity:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.longest_pause_seconds = 0.0  # among those that ended, once training had begun
        self._marks: tuple[int, ...] = (0,)

    def add(self, seconds: float, steps: int, *counters: int) -> None:
        """`counters` only rise, and only when the rank works."""
        if (steps, *counters) != self._marks:
            if self._marks[0]:
                self.longest_pause_seconds = max(self.longest_pause_seconds, seconds - self.seconds)
            self.seconds, self._marks = seconds, (steps, *counters)
