"""What the job's memory was at a fatal OOM. This is the costly part, so it waits until the OOM has proved fatal."""

from __future__ import annotations

from typing import Any

from rankmem import _census, _heap, _models, _snapshot
from rankmem._allocator import Allocators
from rankmem._census import Census, Parts
from rankmem._containment import contained
from rankmem._models import Models
from rankmem._wire import Oom

GONE_SHARE = 0.5


def examine(torch: Any, oom: Oom, models: Models, allocators: Allocators | None, earlier: Census | None) -> Oom:
    """`earlier` is the model as last seen whole.

    The traceback still holds the job's tensors. Each finding may fail without costing the others.
    """
    now = allocators.read(oom.reading.device) if allocators and oom.reading else None
    freed_bytes = oom.reading.allocated_bytes - now.allocated_bytes if oom.reading and now else 0
    oom = oom._replace(census=contained(_models.HOOK, _take_census)(torch, oom, models, earlier, freed_bytes))
    if allocators is None or not allocators.is_native or not allocators.may_ask_torch():
        return oom
    path, largest_free_bytes = contained(_snapshot.HOOK, _snapshot.write_if_asked)(torch, oom.device) or ("", None)
    return oom._replace(snapshot=path, largest_free_bytes=largest_free_bytes)


def _take_census(torch: Any, oom: Oom, models: Models, earlier: Census | None, freed_bytes: int) -> Census | None:
    found = _heap.search()
    census = (
        _census.of_heap(torch, found, oom.steps) if found else _census.of_model(torch, models.everything(), oom.steps)
    )
    if oom.reading is None:
        return census
    left, whole = _parts_on(census, oom.reading.device), _parts_on(earlier, oom.reading.device)
    # A job may tidy up before it dies, as Lightning does by moving its model to the CPU.
    if earlier is not None and left.weights_bytes < GONE_SHARE * whole.weights_bytes <= freed_bytes:
        parts = whole._replace(other_tensors_bytes=left.other_tensors_bytes, piles=left.piles)
        return earlier._replace(steps=oom.steps, parts=(parts,))
    return census if left.weights_bytes or freed_bytes <= GONE_SHARE * oom.reading.allocated_bytes else None


def _parts_on(census: Census | None, device: int) -> Parts:
    return next((parts for parts in (census.parts if census else ()) if parts.device == device), Parts(device))
