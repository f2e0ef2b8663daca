"""The rankmem probe: reports this process's GPU memory to the agent on its node.

It uses the standard library only, and does nothing until the job itself imports torch.
"""

from __future__ import annotations

import os
import sys

from rankmem import _imports
from rankmem._risk import Risk, at_risk, on_risk

__all__ = ["Risk", "at_risk", "attach", "on_risk"]

# Most modules are imported late. They must come from this release, even if an upgrade has moved a symlink by then.
__path__[:] = map(os.path.realpath, __path__)

_attached = False


def attach() -> None:
    """Watches this process. Call it before or after importing torch, as often as you like; it never raises."""
    global _attached  # noqa: PLW0603
    if not _attached:
        _attached = True
        is_late = "torch" in sys.modules
        _imports.after_import("reporter", "torch", lambda torch: _install_hooks(torch, is_late))


def _install_hooks(torch: object, is_late: bool) -> None:
    # Imported late, so that a Python that never loads torch pays almost nothing.
    from rankmem import _hooks

    _hooks.install(torch, is_late)
