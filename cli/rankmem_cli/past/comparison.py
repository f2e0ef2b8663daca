"""Two jobs side by side, as the JSON that `rankmem compare --json` prints. Either may lack any figure."""

from typing import Any

from rankmem_collector.history.records import Document

PARTS = ("weights_bytes", "gradients_bytes", "optimizer_bytes", "activations_bytes", "other_tensors_bytes")
_MODEL_STATE = PARTS[:3]
_OF_RANK = ("peak_allocated_bytes", "cached_bytes", "non_torch_bytes", "process_bytes", "headroom_bytes")
_COUNTS = ("parameters", "trainable_parameters")
_LARGEST = 1 << 64

Figures = dict[str, Any]


class MalformedError(Exception):
    pass


class Side:
    """One of the two jobs, checked, since it may come from a file that someone has edited."""

    def __init__(self, job: Document) -> None:
        self.ranks: dict[int, Figures] = {}
        ranks = [_object(rank, "a rank") for rank in job.get("ranks") or ()]
        for rank in ranks:
            number = _whole(rank, "rank", "a")
            if number is None or number in self.ranks:
                raise MalformedError("a rank has no number" if number is None else f"rank {number} is there twice")
            whose = f"rank {number}'s"
            parts = _object(rank.get("parts"), f"{whose} parts")
            figures = {key: _whole(parts, key, whose) for key in PARTS}
            self.ranks[number] = _with_ratios(
                figures | {key: _whole(rank, key, whose) for key in (*_OF_RANK, *_COUNTS)}
            )
        self.settings = _object(job.get("settings"), "its settings")
        self.fullest_rank = max(sorted(self.ranks), key=lambda number: _need(self.ranks[number]), default=None)
        ooms = [_object(oom, "an OOM") for oom in _list(job.get("ooms"), "its ooms")]
        self.heading = {
            **{key: job.get(key) for key in ("name", "job_id", "record_id", "program", "outcome")},
            "rank_count": len(ranks),
            "world_size": _whole(job, "world_size", "its"),
            "steps": max((_whole(rank, "steps", "a rank's") or 0 for rank in ranks), default=0) or None,
            "oom_cause": next((oom.get("cause") or "unknown" for oom in ooms if oom.get("fatal")), None),
            "fullest_rank": self.fullest_rank,
        }

    @property
    def fullest(self) -> Figures | None:
        return None if self.fullest_rank is None else self.ranks[self.fullest_rank]

    @property
    def total(self) -> Figures:
        """A sum that lacks a rank is unknown, and not smaller."""
        columns = {key: [rank[key] for rank in self.ranks.values()] for key in (*PARTS, *_OF_RANK, *_COUNTS)}
        return _with_ratios({key: sum(each) if each and None not in each else None for key, each in columns.items()})


def compare_jobs(a: Side, b: Side) -> Document:
    both_have_settings = a.settings and b.settings
    return {
        "a": a.heading,
        "b": b.heading,
        "fullest": _pair(a.fullest, b.fullest),
        "total": _pair(a.total, b.total),
        "ranks": [{"rank": rank, **_pair(a.ranks.get(rank), b.ranks.get(rank))} for rank in sorted(a.ranks | b.ranks)],
        "settings": _differences(a.settings, b.settings) if both_have_settings else None,
    }


def _pair(a: Figures | None, b: Figures | None) -> Document:
    if a is None or b is None:
        return {"a": a, "b": b, "change": None}
    change = {key: None if a[key] is None or b[key] is None else round(b[key] - a[key], 2) for key in a}
    return {"a": a, "b": b, "change": change}


def _differences(a: Document, b: Document) -> Document:
    return {key: {"a": a.get(key), "b": b.get(key)} for key in sorted(a | b) if a.get(key) != b.get(key)}


def _with_ratios(figures: Figures) -> Figures:
    def per_parameter(*keys: str) -> float | None:
        sizes = [figures[key] for key in keys]
        return round(sum(sizes) / figures["parameters"], 2) if figures["parameters"] and None not in sizes else None

    return figures | {
        "state_bytes_per_parameter": per_parameter(*_MODEL_STATE),
        "peak_bytes_per_parameter": per_parameter("peak_allocated_bytes"),
    }


def _need(figures: Figures) -> int:
    return int(figures["peak_allocated_bytes"] or figures["process_bytes"] or 0)


def _whole(document: Document, key: str, whose: str) -> int | None:
    value = document.get(key)
    if value is None:
        return None
    # Some tools write whole numbers back as 1.5e10, or as strings.
    number = int(value) if isinstance(value, str) and value.isdecimal() and len(value) <= 20 else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) < _LARGEST or number % 1:
        raise MalformedError(f"{whose} {key} is {str(value)[:40]!r}, and not a whole number")
    return int(number)


def _object(value: Any, what: str) -> Document:
    if value is not None and not isinstance(value, dict):
        raise MalformedError(f"{what} should be a JSON object")
    return value or {}


def _list(value: Any, what: str) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise MalformedError(f"{what} should be a JSON array")
    return value or []
