"""Where the probe meets torch. All of this runs on the job's own threads."""

from __future__ import annotations

import atexit
import os
from typing import Any

from rankmem import _settings, _snapshot, _topology
from rankmem._imports import after_import
from rankmem._patching import after_call, contained, hide_from_compiler
from rankmem._rank import Rank

_rank: Rank | None = None


def install(torch: Any) -> None:
    def start_afresh() -> None:
        global _rank  # noqa: PLW0603
        if _rank is not None:
            _rank.abandon()
        _rank = Rank(torch)

    def on_rank(method: str) -> Any:
        def call(*args: Any) -> None:
            getattr(_rank, method)(*args)  # looked up at each call, since a forked child has a Rank of its own

        return contained(call)

    def on_cuda_init() -> None:
        on_rank("cuda_initialised")()
        observer = on_rank("out_of_memory")
        hide_from_compiler(torch, observer)
        torch._C._cuda_attach_out_of_memory_observer(observer)
        _snapshot.record_history_if_asked(torch)

    start_afresh()
    os.register_at_fork(after_in_child=contained(start_afresh))
    atexit.register(on_rank("exiting"))
    after_call(torch._C, "_cuda_setMemoryFraction", on_rank("fraction_set"))
    after_import("torch.distributed.distributed_c10d", lambda c10d: _watch_groups(c10d, on_rank("group_joined")))
    after_import("torch.optim.optimizer", lambda module: _watch_steps(torch, module))
    _topology.watch_frameworks()
    _settings.watch_checkpointing()
    if torch.cuda.is_initialized():
        contained(on_cuda_init)()
    else:
        torch.cuda._lazy_call(contained(on_cuda_init))


def _watch_groups(c10d: Any, joined: Any) -> None:
    # The last thing that init_process_group does; wrapping that itself would put the probe in its warnings and errors.
    after_call(c10d, "_update_default_pg", joined)
    if c10d.is_initialized():
        joined(c10d._get_default_group())


def _watch_steps(torch: Any, optimizer_module: Any) -> None:
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_compiling():  # a constant to the compiler, which then traces nothing more
            return
        try:
            if _rank is not None:
                _rank.optimizer_stepped(optimizer)
        except Exception:
            return

    hide_from_compiler(torch, after_step)
    optimizer_module.register_optimizer_step_post_hook(after_step)
