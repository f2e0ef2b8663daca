"""Looks at the job's modules and objects, and runs none of their code."""

from __future__ import annotations

import sys
from typing import Any


def loaded(name: str) -> Any:
    """What `module.attribute` names, or None if the job has not imported it."""
    module, _, attribute = name.rpartition(".")
    return attributes(sys.modules.get(module)).get(attribute)


def attributes(owner: Any) -> dict[str, Any]:
    """`vars(owner)`. Frameworks put warnings, and even collectives, behind their attributes."""
    try:
        found: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    return found
