"""Jobs made of arithmetic, sampled as the probe would, for what takes too long or too many ranks to run."""

import random
from dataclasses import dataclass, field

from rankmem_core.alerts import rules
from rankmem_core.alerts.hysteresis import JobAlerts
from rankmem_core.alerts.rules.context import JobContext
from rankmem_core.alerts.thresholds import Thresholds
from rankmem_core.forecast.samples import AllocatorSample, GpuSample, Level
from rankmem_core.forecast.tracks import GpuTrack, RankTrack

MIB, GIB = 1 << 20, 1 << 30
GPU = 40 * GIB
CAPACITY = 39 * GIB


def track(rank=0, sample=None, **fields):
    """A rank that has settled, on a GPU of its own."""
    made = RankTrack("node-1", 0.0, 60.0, **{"rank": rank, "numbered": True, "steps": 10, **fields})
    made.activity.add(60.0, 10)
    if sample is not None:
        feed(made, sample)
    return made


def feed(rank, sample):
    rank.gpus.setdefault("GPU-a", GpuTrack("GPU-a", rank.rank % 8, sample)).add(sample)


def steady(peak_bytes, reserved_bytes=None, **gpu):
    allocator = AllocatorSample(peak_bytes // 2, reserved_bytes or peak_bytes, peak_bytes, new_peak_bytes=peak_bytes)
    return GpuSample(60.0, 10, allocator, **{"total_bytes": GPU, "capacity_bytes": CAPACITY, **gpu})


def conditions(ranks, firing=None, thresholds=None):
    job = JobContext(ranks, len(ranks), firing or {}, thresholds or Thresholds())
    return {condition.name: condition for condition in rules.conditions(job)}


@dataclass
class Trainer:
    """`floor` and `swing` give the bytes at the end of a step, and what its peak adds, for each step's number."""

    floor: callable
    swing: callable
    step_seconds: float = 0.1
    resets_peak: bool = False
    seen_share: float = 0.6  # of the swing, at most, by the sampler
    rank: RankTrack = field(default_factory=lambda: RankTrack("node-1", 0.0, 0.0, numbered=True))
    died_at: float | None = None

    def __post_init__(self):
        self._step = self._peak = self._counter = self._turnover = 0
        self._random = random.Random(0)

    def advance(self, seconds):
        floors, peaks = [], []
        while (self._step + 1) * self.step_seconds <= seconds + 1e-9:
            self._step += 1
            floor, swing = int(self.floor(self._step)), int(self.swing(self._step))
            if floor + swing > CAPACITY:
                self.died_at = self._step * self.step_seconds
                return
            floors.append(floor)
            peaks.append(floor + swing)
            self._turnover += 4 * swing
        low = min(floors, default=int(self.floor(self._step)))
        top = max(peaks, default=0)
        moved = bool(peaks) and (self.resets_peak or top > self._peak)
        self._peak = max(self._peak, top, low)
        seen = low + int(max(0, top - low) * self.seen_share * self._random.random())
        allocator = AllocatorSample(
            *(low, self._peak, self._peak),
            ooms=0,
            turnover_bytes=self._turnover,
            new_peak_bytes=top if moved else None,
            high_bytes=seen,
            low=Level(low, 0),
            step_end=Level(low, 0) if floors else None,
        )
        self.rank.seconds, self.rank.steps = seconds, self._step
        feed(self.rank, GpuSample(seconds, self._step, allocator, total_bytes=GPU, capacity_bytes=CAPACITY))
        self.rank.note_progress()


def watch(trainers, seconds, every=1.0):
    """Returns the job's alerts; their `fired_at` is the job's own time."""
    book = JobAlerts(Thresholds())
    for number, trainer in enumerate(trainers):
        trainer.rank.rank = number
    for sample in range(1, int(seconds / every) + 1):
        for trainer in trainers:
            trainer.advance(sample * every)
        if any(trainer.died_at for trainer in trainers):
            break
        holding = conditions([trainer.rank for trainer in trainers], book.firing)
        book.update(holding.values(), sample * every, sample * every)
    return list(book.history)


def loud(alerts):
    return [alert for alert in alerts if alert.condition.severity != "info"]
