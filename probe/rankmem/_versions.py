"""Which releases of torch the probe works with."""

from __future__ import annotations

import re
from typing import Any

OLDEST_TORCH = (2, 0)  # before it there is no global hook for steps, and no way to ask a tensor for its storage's size


def version_of(torch: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
