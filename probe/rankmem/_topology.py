"""Finds the rank's parallel coordinates, with no collective and no import."""

from __future__ import annotations

import sys
from typing import Any

from rankmem._imports import after_import
from rankmem._patching import after_call

_found: dict[str, tuple[int, int]] = {}


def watch_frameworks() -> None:
    after_import("torch.distributed.pipelining.stage", _watch_stages)


def coordinates() -> dict[str, tuple[int, int]]:
    """Index and size along each axis that is known so far."""
    return dict(_found)


def steps_in_parts() -> bool:
    """DeepSpeed's ZeRO calls Optimizer.step once for each group of parameters."""
    return "deepspeed.runtime.engine" in sys.modules


def _watch_stages(module: Any) -> None:
    def note(stage: Any, *args: Any, **kwargs: Any) -> None:
        _found["pp"] = (stage.group_rank, stage.group_size)  # not stage_index: a rank can own several stages

    after_call(module._PipelineStageBase, "__init__", note)
