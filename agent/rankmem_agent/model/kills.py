"""Matches the kernel's counts of OOM kills, which name no process, with the processes that died."""

from collections.abc import Mapping, Sequence

NODE_COUNTER = "node"
DYING_SECONDS = 10.0  # the count rises before the signal is sent, and a large process is slow to go
UNCLAIMED_LIMIT = 1024


class OomKills:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._unclaimed: dict[str, list[float]] = {}  # when each kill was seen
        self._looked_at = 0.0

    def update(self, counts: Mapping[str, int], now: float) -> None:
        for name, number in counts.items():
            if (fresh := number - self._counts.get(name, number)) > 0:
                self._unclaimed.setdefault(name, []).extend([now] * min(fresh, UNCLAIMED_LIMIT))
        self._counts = dict(counts)
        # Kills expire by the time of the last reading, since a death after it is heard of only now.
        since, self._looked_at = self._looked_at - DYING_SECONDS, now
        recent = {name: [at for at in times if at > since] for name, times in self._unclaimed.items()}
        self._unclaimed = {name: times for name, times in recent.items() if times}

    def claim(self, counters: Sequence[str]) -> bool:
        """Whether the OOM killer ended a process that these counters cover. Each kill explains one death."""
        # The narrowest counter that still exists decides, so a kill elsewhere on the node is not taken for this one.
        witness = next((name for name in counters if name in self._counts or self._unclaimed.get(name)), None)
        if witness is None or not self._unclaimed.get(witness):
            return False
        for name in counters:
            del self._unclaimed.get(name, [])[:1]
        return True
