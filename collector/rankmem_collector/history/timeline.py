"""Each rank's memory over time, in bounded space.

A point covers an interval, and holds the worst of it: peaks and floors survive any thinning. Intervals are a power of
two seconds long and start at its multiples, so lines can be joined in any order, and more than once.
"""

import bisect
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from rankmem_core.forecast.tracks import RankTrack

COLUMNS = {
    "steps": max,
    "allocated_low_bytes": min,
    "recent_peak_bytes": max,
    "reserved_bytes": max,
    "process_bytes": max,
    "limit_bytes": min,
    "headroom_bytes": min,
}
MOST_POINTS, FEWEST_POINTS = 256, 32  # for one rank
JOB_POINTS = 1 << 17  # shared by a live job's ranks, since any of them may yet become the fullest
KEPT_RANKS = 32

_FOLDS = tuple(COLUMNS.values())
_UNKNOWN = tuple(math.inf if fold is min else -math.inf for fold in _FOLDS)  # loses to any figure


class Line:
    def __init__(self) -> None:
        self.interval_seconds = 1.0
        self._starts = array("d")
        self._columns = {name: array("d") for name in COLUMNS}

    def add(self, at: float, figures: Sequence[float | None], limit: int = MOST_POINTS) -> None:
        """`figures` are in the order of COLUMNS."""
        start = at - at % self.interval_seconds
        index = bisect.bisect_left(self._starts, start)
        if index == len(self._starts) or self._starts[index] != start:
            self._starts.insert(index, start)
            for column, unknown in zip(self._columns.values(), _UNKNOWN, strict=True):
                column.insert(index, unknown)
        for column, fold, figure in zip(self._columns.values(), _FOLDS, figures, strict=True):
            if figure is not None:
                column[index] = fold(column[index], figure)
        while len(self._starts) > limit:
            self._widen(self.interval_seconds * 2)

    def copy(self) -> "Line":
        line = Line()
        line.interval_seconds, line._starts = self.interval_seconds, self._starts[:]
        line._columns = {name: column[:] for name, column in self._columns.items()}
        return line

    def joined(self, other: "Line") -> "Line":
        line, finer = (self.copy(), other) if self.interval_seconds >= other.interval_seconds else (other.copy(), self)
        for at, *figures in finer._points():
            line.add(at, figures)
        return line

    @property
    def room(self) -> tuple[float, ...]:
        """Sorts the fullest first."""
        used = (-max(self._columns[name], default=0) for name in ("recent_peak_bytes", "process_bytes"))
        return min(self._columns["headroom_bytes"], default=math.inf), *used

    def document(self) -> dict[str, Any]:
        columns = {
            name: [int(figure) if math.isfinite(figure) else None for figure in column]
            for name, column in self._columns.items()
        }
        return {"interval_seconds": self.interval_seconds, "at": list(self._starts), **columns}

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Line":
        line, starts = cls(), document["at"]
        line.interval_seconds, line._starts = document["interval_seconds"], array("d", starts)
        for name, unknown in zip(COLUMNS, _UNKNOWN, strict=True):
            figures = document.get(name) or [None] * len(starts)
            line._columns[name] = array("d", (unknown if figure is None else figure for figure in figures))
        return line

    def _points(self) -> Iterable[tuple[float, ...]]:
        return zip(self._starts, *self._columns.values(), strict=True)

    def _widen(self, interval_seconds: float) -> None:
        starts, columns = self._starts, self._columns
        wider = [at - at % interval_seconds for at in starts]
        firsts = [index for index, at in enumerate(wider) if not index or at != wider[index - 1]]
        spans = [slice(*span) for span in zip(firsts, [*firsts[1:], None], strict=True)]
        self.interval_seconds, self._starts = interval_seconds, array("d", (wider[index] for index in firsts))
        self._columns = {
            name: array("d", [fold(columns[name][span]) for span in spans]) for name, fold in COLUMNS.items()
        }


class Timeline:
    def __init__(self, lines: dict[int, Line] | None = None) -> None:
        self._lines = lines or {}

    def add(self, at: float, track: RankTrack) -> None:
        line = self._lines.get(track.rank) or self._lines.setdefault(track.rank, Line())
        line.add(at, _figures(track), max(FEWEST_POINTS, min(MOST_POINTS, JOB_POINTS // len(self._lines))))

    def notable(self, job: dict[str, Any]) -> "Timeline":
        """A copy of KEPT_RANKS at most: those with an OOM or an alert, each stage's fullest, then the fullest."""
        stages = {rank.get("rank"): rank.get("pp_stage") for rank in job.get("ranks", ())}
        fullest = sorted(self._lines.keys() & stages.keys(), key=lambda rank: (self._lines[rank].room, rank))
        of_stage: dict[int | None, int] = {}
        for rank in fullest:
            of_stage.setdefault(stages[rank], rank)
        failed = [oom.get("rank") for oom in job.get("ooms", ()) if oom.get("fatal")]
        alerted = [alert.get("rank") for alert in reversed(job.get("alerts", ()))]
        few = KEPT_RANKS // 4  # so that no one reason takes every place
        reasons = (list(dict.fromkeys(ranks))[:few] for ranks in (failed, alerted, of_stage.values()))
        wanted = dict.fromkeys(rank for ranks in (*reasons, fullest) for rank in ranks if rank in self._lines)
        return Timeline({rank: self._lines[rank].copy() for rank in list(wanted)[:KEPT_RANKS]})

    def joined(self, other: "Timeline") -> "Timeline":
        both = {rank: line.joined(other._lines[rank]) for rank, line in self._lines.items() if rank in other._lines}
        return Timeline(self._lines | other._lines | both)

    def document(self) -> list[dict[str, Any]]:
        return [{"rank": rank, **self._lines[rank].document()} for rank in sorted(self._lines)]

    @classmethod
    def from_document(cls, document: list[dict[str, Any]]) -> "Timeline":
        return cls({line["rank"]: Line.from_document(line) for line in document})


def _figures(track: RankTrack) -> tuple[int | None, ...]:
    card = track.tightest
    if card is None:
        return track.steps, *[None] * (len(COLUMNS) - 1)
    allocator = card.latest.allocator
    return (
        track.steps,
        min((allocator.low or allocator).allocated_bytes, allocator.allocated_bytes) if allocator else None,
        card.recent_peak_bytes,
        allocator.reserved_bytes if allocator else None,
        card.latest.process_bytes,
        card.limit_bytes,
        card.headroom_bytes,
    )
