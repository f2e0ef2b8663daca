"""A rank's GPU as a stacked bar: what the rank needs, then its headroom, then what it cannot have."""

from rankmem_core.oom.breakdown import share_out
from rankmem_core.report.job import ReportedRank, Sizes

# What each part of a GPU is called, in the order in which they are drawn. An OOM's breakdown has these keys too.
PARTS = {
    "weights_bytes": "weights",
    "gradients_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "other_tensors_bytes": "other tensors",
    "activations_bytes": "activations, the rest",
    "tensors_bytes": "tensors",
    "process_bytes": "its process",
    "cached_bytes": "cached",
    "free_bytes": "free",
    "capped_bytes": "beyond its cap",
    "non_torch_bytes": "non-torch",
    "stray_bytes": "stray contexts",
    "sibling_bytes": "the job's other ranks",
    "other_bytes": "other processes",
    "driver_bytes": "driver",
    "unattributed_bytes": "no owner known",
    "rest_bytes": "driver, unowned",
    "unknown_bytes": "not known",
}
_HELD_BY_OTHERS = ("non_torch_bytes", "stray_bytes", "sibling_bytes", "other_bytes")


def stack(rank: ReportedRank) -> Sizes:
    """The parts that are not empty. They add up to the GPU, and `cached` and `free` to the headroom."""
    need, headroom = rank.need_bytes, rank.headroom_bytes
    if need is None:
        return {}
    parts = _tensors(rank, need)
    cached = max(0, (rank.reserved_bytes or 0) - need)
    parts["cached_bytes"] = cached if headroom is None else min(cached, headroom)
    if headroom is not None:
        parts["free_bytes"] = headroom - parts["cached_bytes"]
    # NVML and the allocator are read at different moments, so the others get no more than is left.
    left = max(0, (rank.total_bytes or 0) - sum(parts.values()))
    others, rest = share_out(left, {name: getattr(rank, name) or 0 for name in _HELD_BY_OTHERS})
    parts |= {**others, _name_of_rest(rank, need): rest}
    return {name: parts[name] for name in PARTS if parts.get(name)}


def _tensors(rank: ReportedRank, need: int) -> Sizes:
    if rank.peak_allocated_bytes is None:
        return {"process_bytes": need}
    lasting = {name: part for name, part in (rank.breakdown or {}).items() if name != "activations_bytes"}
    if not lasting or not lasting.keys() <= PARTS.keys():
        return {"tensors_bytes": need}
    shares, rest = share_out(need, lasting)
    return {**shares, "activations_bytes": rest}


def _name_of_rest(rank: ReportedRank, need: int) -> str:
    headroom, cap = rank.headroom_bytes, rank.cap_bytes
    if headroom is None:
        return "unknown_bytes"
    return "capped_bytes" if cap is not None and need + headroom >= cap else "rest_bytes"
