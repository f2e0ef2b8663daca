"""Takes out of torch's counters the pages that were unmapped without its knowing, as vLLM's `sleep()` does."""

import copy

from rankmem_proto.v1.rank_pb2 import Allocator


def mapped_only(sample: Allocator, now_bytes: int, most_bytes: int) -> Allocator:
    """`now_bytes` are unmapped at the sample, and `most_bytes` were at some time since the one before."""
    shown = copy.deepcopy(sample)
    shown.allocated_bytes = max(0, sample.allocated_bytes - now_bytes)
    shown.reserved_bytes = max(0, sample.reserved_bytes - now_bytes)
    # A peak may be from before or after the unmapping. Err low, since too high can be more than the GPU has.
    for name in ("new_peak_bytes", "high_bytes"):
        if sample.HasField(name):
            setattr(shown, name, max(shown.allocated_bytes, getattr(sample, name) - most_bytes))
    for name in ("low", "step_end"):
        if sample.HasField(name):
            level = getattr(shown, name)
            level.allocated_bytes = max(0, level.allocated_bytes - most_bytes)
            if level.model_bytes > level.allocated_bytes:
                level.model_bytes = level.allocated_bytes
    return shown
