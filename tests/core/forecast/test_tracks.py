"""What counts as a rank's need, and as a trend, where the plain figures mislead."""

import pytest

from rankmem_core.alerts.risk import risks
from rankmem_core.alerts.thresholds import Thresholds
from rankmem_core.forecast.samples import AllocatorSample, GpuSample, Level
from support.synthetic import CAPACITY, GIB, GPU, MIB, feed, track


class Server:
    """Holds 10 GiB, and is seen with 2 GiB more."""

    def __init__(self):
        self.rank, self._seconds, self._peak_bytes, self._ooms = track(steps=0), 0, 0, 0

    def runs(self, seconds, *, floor=10 * GIB, high=12 * GIB, outside=0, ooms=0, steps=0, unmapped=0, **allocator):
        for _ in range(seconds):
            self._seconds, self._ooms = self._seconds + 1, self._ooms + ooms
            new_peak_bytes, self._peak_bytes = high if high > self._peak_bytes else None, max(high, self._peak_bytes)
            figures = {"new_peak_bytes": new_peak_bytes, "high_bytes": high, "low": Level(floor), **allocator}
            sample = AllocatorSample(floor, self._peak_bytes - unmapped, self._peak_bytes, ooms=self._ooms, **figures)
            gpu = {"capacity_bytes": CAPACITY - outside, "non_torch_bytes": outside, "unmapped_bytes": unmapped}
            feed(self.rank, GpuSample(self._seconds, steps, sample, total_bytes=GPU, **gpu))
        return self.rank.gpus["GPU-a"]

    def is_warned(self):
        return any(risk.severity != "info" for risk in risks(self.rank, Thresholds()))


@pytest.mark.parametrize("trial", [{"ooms": 1}, {"after_trial": True}])
def test_a_trial_sets_neither_the_recent_peak_nor_the_least_headroom(trial):
    server = Server()
    server.runs(20, high=15 * GIB)
    gpu = server.runs(1, high=CAPACITY, **trial)
    if "ooms" in trial:
        assert server.runs(20).least_headroom_bytes == 0  # until the OOM is known to be caught
        gpu.forget_peak()
    server.runs(2)
    assert (gpu.recent_peak_bytes, gpu.least_headroom_bytes) == (12 * GIB, CAPACITY - 15 * GIB)


def test_the_pool_of_a_cuda_graph_is_in_use_and_is_counted_once():
    server = Server()
    gpu = server.runs(1, high=30 * GIB, graph_pool_bytes=20 * GIB)  # the capture
    assert gpu.recent_peak_bytes == 30 * GIB
    assert server.runs(100, high=11 * GIB, graph_pool_bytes=20 * GIB).recent_peak_bytes == 31 * GIB


def test_a_rank_that_goes_to_sleep_no_longer_needs_its_peak():
    server = Server()
    server.runs(5)
    gpu = server.runs(1, floor=GIB, high=GIB, unmapped=9 * GIB)
    assert gpu.recent_peak_bytes <= 3 * GIB  # all that is still mapped


@pytest.mark.parametrize(
    ("quiet_seconds", "floor_gib", "steps_a_second", "is_warned"),
    [(0, 36, 0, False), (200, 36, 0, True), (0, 20, 0, True), (0, 36, 1, True)],
    ids=["start-up", "long after it", "larger than any", "at every step"],
)
def test_growth_outside_torch(quiet_seconds, floor_gib, steps_a_second, is_warned):
    server, held = Server(), {"floor": floor_gib * GIB, "high": floor_gib * GIB + 100 * MIB}
    server.runs(1 + quiet_seconds, **held)
    for second in range(1, 41):
        server.runs(1, outside=(CAPACITY - held["high"]) * second // 45, steps=second * steps_a_second, **held)
    assert server.is_warned() == is_warned
