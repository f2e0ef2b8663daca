"""CUDA graphs: their private pools look like cache and are not, and a replay moves none of the allocator's counters."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any, Callable, NamedTuple

from rankmem._counters import Reading
from rankmem._imports import after_import
from rankmem._patching import after_call

HOOK = "graphs"


class _Capture(NamedTuple):
    graph: weakref.ref[Any]
    pool: Any
    spare_bytes: Counter[int]  # on each card: what it added to the pool's unallocated memory


class Graphs:
    def __init__(self) -> None:
        self.replays = 0
        self.read: Callable[[], list[Reading]] = list  # the allocators', once there are any
        self._unallocated_before: Counter[int] = Counter()
        self._captures: list[_Capture] = []

    def watch(self) -> None:
        def patch(module: Any) -> None:
            after_call(HOOK, module.CUDAGraph, "capture_begin", self._began)
            after_call(HOOK, module.CUDAGraph, "capture_end", self._ended)
            after_call(HOOK, module.CUDAGraph, "replay", self._replayed)
            after_call(HOOK, module.CUDAGraph, "reset", self._was_reset)

        after_import(HOOK, "torch.cuda.graphs", patch)

    def pool_bytes(self, device: int) -> int | None:
        captures = self._of_live_pools()
        return max(0, sum(each.spare_bytes[device] for each in captures)) if captures else None

    def _began(self, *args: Any, **kwargs: Any) -> None:
        self._unallocated_before = self._unallocated()

    def _ended(self, graph: Any) -> None:
        """All that is reserved and allocated during a capture is the pool's."""
        spare_bytes = self._unallocated()
        spare_bytes.subtract(self._unallocated_before)
        self._captures = [*self._of_live_pools(), _Capture(weakref.ref(graph), graph.pool(), spare_bytes)]

    def _replayed(self, graph: Any) -> None:
        self.replays += 1

    def _was_reset(self, graph: Any) -> None:
        self._captures = [each._replace(graph=_GONE) if each.graph() is graph else each for each in self._captures]

    def _unallocated(self) -> Counter[int]:
        return Counter({each.device: each.reserved_bytes - each.allocated_bytes for each in self.read()})

    def _of_live_pools(self) -> list[_Capture]:
        """Graphs can share a pool, which lasts as long as any of them."""
        captures = self._captures
        pools = {each.pool for each in captures if each.graph() is not None}
        return [each for each in captures if each.pool in pools]


_GONE: weakref.ref[Any] = weakref.ref(set())
