"""torch.distributed.pipelining."""

from __future__ import annotations

from typing import Any

from rankmem._integrations.base import Integration, Listeners
from rankmem._patching import wrap_in
from rankmem._topology import HOOK, Level


class Pipelining(Integration):
    passes = {"step": r"/torch/distributed/pipelining/schedules\.py$"}

    def watch(self, listeners: Listeners) -> None:
        def made(stage: Any, *args: Any, **kwargs: Any) -> None:
            # Not stage_index: a rank can own several.
            listeners.topology.note(Level.WHOLE_LAYOUT, "pipelining", {"pp": (stage.group_rank, stage.group_size)})

        wrap_in(HOOK, "torch.distributed.pipelining.stage", "_PipelineStageBase.__init__", after=made)
