"""Works out a rank's recent peak. torch's own counter is all-time, other code resets it, and a sampler misses peaks."""

from rankmem_collector.analysis.samples import AllocatorSample

RECENT_SECONDS = 15.0
RECENT_STEPS = 10


class RecentPeak:
    """The last exact peak is taken to recur until something shows that it does not."""

    def __init__(self) -> None:
        self._exact_bytes = 0
        self._failed_at_step: int | None = None
        self._ooms = 0
        self._began: tuple[float, int] | None = None
        self._this, self._last = _Span(), _Span()

    @property
    def bytes(self) -> int:
        seen_bytes = max(self._this.seen_bytes, self._last.seen_bytes)
        # Nothing can have been allocated that was not reserved.
        ceiling_bytes = max(self._this.reserved_bytes, self._last.reserved_bytes)
        return max(seen_bytes, min(self._exact_bytes, ceiling_bytes))

    def add(self, seconds: float, steps: int, sample: AllocatorSample) -> None:
        began_seconds, began_steps = self._began = self._began or (seconds, steps)
        if seconds - began_seconds >= RECENT_SECONDS and (steps - began_steps >= RECENT_STEPS or not steps):
            self._this, self._last, self._began = _Span(), self._this, (seconds, steps)
        if (sample.ooms or 0) > self._ooms:
            self._ooms, self._failed_at_step = sample.ooms or 0, steps
        elif self._failed_at_step is not None and steps > self._failed_at_step:
            # It caught the OOM and went on, as a batch-size finder does: what it reached then is not its need.
            self._this, self._last, self._exact_bytes, self._failed_at_step = _Span(), _Span(), 0, None
        if sample.new_peak_bytes is not None:
            self._exact_bytes = max(sample.new_peak_bytes, self._this.exact_bytes, self._last.exact_bytes)
        elif not self._exact_bytes and not self._ooms:  # the collector came late
            self._exact_bytes = sample.peak_allocated_bytes
        self._this.add(sample)


class _Span:
    __slots__ = ("exact_bytes", "reserved_bytes", "seen_bytes")

    def __init__(self) -> None:
        self.exact_bytes = self.seen_bytes = self.reserved_bytes = 0

    def add(self, sample: AllocatorSample) -> None:
        self.exact_bytes = max(self.exact_bytes, sample.new_peak_bytes or 0)
        self.seen_bytes = max(self.seen_bytes, self.exact_bytes, sample.high_bytes or 0, sample.allocated_bytes)
        self.reserved_bytes = max(self.reserved_bytes, sample.reserved_bytes)
