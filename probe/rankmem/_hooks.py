"""Where the probe meets torch. All of this runs on the job's own threads."""

from __future__ import annotations

import atexit
import os
from typing import Any, Callable

from rankmem import _settings, _snapshot, _topology
from rankmem._containment import contained
from rankmem._frameworks import after_joining
from rankmem._imports import after_import
from rankmem._patching import after_call, hide_from_compiler
from rankmem._rank import Rank
from rankmem._steps import StepCounter

_rank: Rank


def install(torch: Any) -> None:
    global _rank  # noqa: PLW0603
    steps = StepCounter(torch, _on_rank(Rank.optimizer_stepped))
    _rank = Rank(torch, steps)

    def start_afresh() -> None:
        global _rank
        steps.restart()
        parent, _rank = _rank, Rank(torch, steps)
        parent.abandon()

    def watch_steps(optimizer_module: Any) -> None:
        hide_from_compiler(torch, steps.after_step)
        optimizer_module.register_optimizer_step_post_hook(steps.after_step)

    def on_cuda_init() -> None:
        _on_rank(Rank.cuda_initialised)()
        observer = _on_rank(Rank.out_of_memory)
        hide_from_compiler(torch, observer)
        torch._C._cuda_attach_out_of_memory_observer(observer)
        _snapshot.record_history_if_asked(torch)

    os.register_at_fork(after_in_child=contained(start_afresh))
    atexit.register(_on_rank(Rank.exiting))
    after_call(torch._C, "_cuda_setMemoryFraction", _on_rank(Rank.fraction_set))
    after_joining(_on_rank(Rank.group_joined))
    after_import("torch.optim.optimizer", watch_steps)
    _topology.watch_frameworks()
    _settings.watch_checkpointing()
    if torch.cuda.is_initialized():
        on_cuda_init()
    else:
        torch.cuda._lazy_call(contained(on_cuda_init))


def _on_rank(method: Callable[..., None]) -> Callable[..., None]:
    """The Rank is looked up at each call, since a forked child has one of its own."""
    return contained(lambda *args: method(_rank, *args))
