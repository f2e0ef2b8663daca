"""Where history is kept, and for how long."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Retention:
    """The records that were written longest ago go first, as soon as any of these is passed."""

    days: int = 90
    jobs: int = 10_000
    size_bytes: int = 1 << 30


@dataclass(frozen=True)
class HistorySettings:
    folder: Path
    retention: Retention = Retention()
    warn: Callable[[str], None] = logging.getLogger(__package__).warning
