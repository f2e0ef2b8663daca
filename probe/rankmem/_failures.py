"""Where the rank meets its failures: the hooks that see one, and what only the process can tell about it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rankmem import _census, _errors, _stacks, _wire
from rankmem._containment import contained
from rankmem._counters import Reading
from rankmem._examination import examine
from rankmem._ooms import HOOK, OomWatch
from rankmem._recovery import Progress
from rankmem._site import Site

if TYPE_CHECKING:
    from rankmem._rank import Rank


class Failures:
    def __init__(self, rank: Rank) -> None:
        self.ooms = OomWatch(self, rank.id)
        self._rank, self._shared = rank, rank.shared
        self._model_before_teardown: _census.Census | None = None

    # Hooks, on the job's threads.

    def allocation_failed(self, device: int, requested_bytes: int, limit_bytes: int, free_bytes: int) -> None:
        allocators = self._rank.allocators
        if allocators is None or self._rank.reporter is None:
            return
        total_bytes = allocators.totals_bytes[device]
        figures = {
            "device": device,
            "requested_bytes": requested_bytes,
            "free_bytes": free_bytes,
            "total_bytes": total_bytes,
            "cap_bytes": limit_bytes if limit_bytes < total_bytes else None,
            "reading": allocators.read_at_failure(device),
        }
        self.ooms.add(self._site(), figures)

    def oom_raised(self, error: BaseException) -> None:
        if self._rank.reporter is not None:
            self.ooms.raised(error, self._site)

    def error_shown(self, shown: Any, exc_type: Any, exc_value: Any, *args: Any, **kwargs: Any) -> None:
        if self._rank.is_reported() and isinstance(exc_value, BaseException):
            self.ooms.shown(exc_value)
            if self._rank.census is None and self._model_before_teardown is None:  # it may be gone by the exit
                self.tearing_down()

    def thread_failed(self, ending: Any) -> None:
        if self._rank.is_reported() and isinstance(ending.exc_value, BaseException):
            self.ooms.ended_thread(ending.exc_value)

    def tearing_down(self, *args: Any) -> None:
        if self.ooms.is_open():
            shared = self._shared
            self._model_before_teardown = _census.of_model(shared.torch, shared.models.everything(), shared.steps.count)

    def _site(self) -> Site:
        return contained(HOOK, self._find_site)() or Site([])

    def _find_site(self) -> Site:
        torch = self._shared.torch
        in_backward = torch._C._current_graph_task_id() != -1
        calls = _stacks.own_calls() + (_stacks.calls_awaiting_backward() if in_backward else [])
        return Site(calls, in_backward, torch.is_grad_enabled(), self._shared.steps.has_graph())

    # What the OomWatch asks, on any thread.

    def progress(self) -> Progress:
        return self._rank.progress()

    def has_peers(self) -> bool:
        return self._rank.group is not None and self._rank.group[1] > 1

    def trains(self) -> bool:
        return bool(self._shared.steps.count) or self._shared.models.has_optimizer()

    def figures_in(self, found: _errors.Failure) -> dict[str, Any]:
        """For a failure that no observer saw, from its message."""
        figures = {name: getattr(found, name) for name in ("source", "requested_bytes", "only_if_full")}
        allocators, told = self._rank.allocators, _errors.account_in(found.error)
        if allocators is None or found.source in _errors.HOST_SOURCES:
            return figures
        if told is None or told.device >= len(allocators.uuids):
            readings = allocators.read_all()
            in_use = {*allocators.windows.copy(), *(reading.device for reading in readings)}
            # With no card in use, it is the context itself that did not fit.
            uuids = tuple(allocators.uuids[device] for device in in_use) or tuple(allocators.uuids)
            return {**figures, "gpu_uuids": uuids, "reading": readings[0] if len(readings) == 1 else None}
        now = allocators.read_at_failure(told.device) or Reading(told.device, 0, 0, 0)
        # The message is rounded, and the counters no longer have what the failed operation held.
        allocated_bytes = max(told.allocated_bytes, now.allocated_bytes)
        return {
            **figures,
            "device": told.device,
            "free_bytes": told.free_bytes,
            "total_bytes": allocators.totals_bytes[told.device],
            "cap_bytes": allocators.cap_bytes(told.device),
            "reading": now._replace(
                allocated_bytes=allocated_bytes, reserved_bytes=max(allocated_bytes, now.reserved_bytes)
            ),
        }

    def examine(self, oom: _wire.Oom) -> _wire.Oom:
        seen = filter(None, (self._model_before_teardown, self._rank.census))
        earlier = max(seen, key=lambda census: census.steps, default=None)
        return examine(self._shared.torch, oom, self._shared.models, self._rank.allocators, earlier)

    def tell(self, oom: _wire.Oom) -> None:
        if self._rank.reporter is not None:
            self._rank.reporter.post(_wire.oom(oom))
