"""Counts what has gone wrong with the probe's hooks. The job never sees it, so the agent must."""

from __future__ import annotations

_faults: dict[tuple[str, str], tuple[int, str]] = {}


def missing(hook: str, what: str) -> None:
    _note(hook, "missing", what)


def stripped(hook: str, what: str) -> None:
    _note(hook, "stripped", what)


def failing(hook: str, error: BaseException) -> None:
    _note(hook, "failing", type(error).__name__)  # its message could hold the job's data


def listed() -> list[tuple[str, str, int, str]]:
    """Each hook and kind of fault, with its count and its latest detail."""
    return [(*key, *latest) for key, latest in sorted(_faults.copy().items())]


def _note(hook: str, kind: str, detail: str) -> None:
    _faults[hook, kind] = _faults.get((hook, kind), (0,))[0] + 1, detail
