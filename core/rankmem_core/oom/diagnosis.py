"""Finds the cause of one OOM from its figures, whether a log printed them or a rank reported them."""

from dataclasses import dataclass, replace
from functools import partial

from rankmem_core.oom.advice import advise
from rankmem_core.oom.figures import OomFigures, Setup
from rankmem_core.wording import GIB, MIB, count, size

ORDINARY_OVERHEAD_BYTES = GIB  # the driver's share and one CUDA context, which every job pays
ROUNDING_BYTES = 32 * MIB  # printed figures are rounded, and so are the allocator's segments
LARGE_SHARE = 0.15  # of the card, beyond the ordinary overhead
NEIGHBOUR_SHARE = 0.10  # of the card, when the other processes are known one by one
STRAY_SHARE = 0.03
FULL_SHARE = 0.90  # of the card; with more than this in tensors, a tidier cache only delays the OOM
FULL_SHARE_OF_OBTAINABLE = 0.97
SPARE_BYTES, SPARE_SHARE = 256 * MIB, 0.03  # with both still free after the request, the card did not refuse it

_FIGURES_MISSING = "unknown", "A GPU allocation failed, but the figures that would say why are missing."


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    summary: str
    evidence: tuple[str, ...] = ()
    needed_bytes: int | None = None  # to get past this one request; the rest of the step may need more
    unknowns: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()


def diagnose(figures: OomFigures, setup: Setup | None = None) -> Diagnosis:
    cause, summary = _cause(figures)
    return Diagnosis(
        cause=cause,
        summary=summary,
        evidence=tuple(_evidence(figures)),
        needed_bytes=None if cause == "unknown" else figures.needed_bytes,
        unknowns=tuple(_unknowns(cause, figures)),
        advice=advise(cause, figures, setup or Setup()),
    )


def diagnose_kill(*, by_oom_killer: bool, setup: Setup | None = None) -> Diagnosis:
    """For a process that was killed with no failed allocation of its own."""
    if by_oom_killer:
        diagnosis = diagnose(OomFigures(source="host"), setup)
        return replace(diagnosis, summary="The host ran out of RAM, and its OOM killer ended a process.")
    return Diagnosis(
        cause="unknown",
        summary="A process was killed by SIGKILL, with no GPU memory error.",
        unknowns=("Who sent the signal: the host's OOM killer, a scheduler or a person.",),
        advice=(
            "Check the host's OOM killer first: `dmesg -T | grep -i 'killed process'`, `sacct -j JOB -o State,MaxRSS` "
            "under Slurm, or `kubectl describe pod` for OOMKilled.",
        ),
    )


def _cause(figures: OomFigures) -> tuple[str, str]:
    requested, total, free = figures.requested_bytes, figures.total_bytes, figures.free_bytes
    if figures.source == "host":
        return "host_oom", "The host ran out of RAM; the GPU did not."
    if figures.source != "allocator":
        return "non_torch", f"{figures.source} could not get GPU memory of its own, outside PyTorch's allocator."
    if figures.beyond_any_card or (requested is not None and total and requested > total):
        return "oversized_request", "One request was larger than the whole card."
    if figures.refused_by_cap or _passes_cap(figures):
        return "fraction_cap", "The process reached its own memory cap (per_process_memory_fraction)."
    if requested is None or not total or figures.allocated_bytes is None:
        return _FIGURES_MISSING
    if free is not None and free - requested > max(SPARE_BYTES, SPARE_SHARE * total):
        return "unknown", "The card had room for the request, yet it was refused."
    if figures.allocated_bytes + requested <= total:
        if free is None:
            return _FIGURES_MISSING
        if verdict := _taken_outside(figures, total):
            return verdict
        if _is_fragmented(figures, requested, total, free):
            return "fragmentation", "Enough memory was unused, but not in one piece."
    return "capacity", "The job's live tensors and the new request do not fit on the card."


def _passes_cap(figures: OomFigures) -> bool:
    cap, held, requested = figures.binding_cap_bytes, figures.held_bytes, figures.requested_bytes
    return cap is not None and held is not None and requested is not None and held + requested > cap - ROUNDING_BYTES


def _taken_outside(figures: OomFigures, total: int) -> tuple[str, str] | None:
    """The verdict when memory outside the allocator made the difference."""
    needed = figures.needed_bytes or 0
    strays = sum(process.used_bytes or 0 for process in figures.stray_contexts)
    neighbours, own = (figures.others_bytes or 0) - strays, figures.non_torch_bytes or 0
    excess = (figures.outside_bytes or 0) - ORDINARY_OVERHEAD_BYTES
    large = excess >= LARGE_SHARE * total and excess + (figures.cached_bytes or 0) >= needed
    unseen = (figures.outside_bytes or 0) - strays - neighbours - own
    if large and own > max(neighbours + unseen, strays):
        return "non_torch", "This process held much of the card outside PyTorch's allocator."
    if strays >= max(needed, STRAY_SHARE * total, neighbours + unseen):
        return "stray_context", "Small CUDA contexts of other processes took the room that the request needed."
    if neighbours >= max(needed, NEIGHBOUR_SHARE * total) or (large and neighbours > unseen):
        return "other_process", "Other processes held much of the card."
    if large and figures.unowned_bytes and 2 * figures.unowned_bytes >= unseen:
        return "unknown", "Much of the GPU's memory was in use, but no process held it."
    if large:
        outside = "this process" if figures.process_bytes is not None else "this process's PyTorch allocator"
        return "other_process", f"Much of the card was held outside {outside}."
    return None


def _is_fragmented(figures: OomFigures, requested: int, total: int, free: int) -> bool:
    allocated, cached = figures.allocated_bytes or 0, figures.cached_bytes or 0
    full = min(FULL_SHARE * total, FULL_SHARE_OF_OBTAINABLE * (allocated + cached + free))
    # Where the free memory alone should have done, a small cache is not what stood in the way.
    return allocated < full and cached + (free if free < requested else 0) >= requested


def request_evidence(figures: OomFigures) -> list[str]:
    lines = []
    if figures.beyond_any_card:
        lines.append("It asked for more than 1 EB.")
    elif figures.requested_bytes is not None:
        room = ""
        if figures.free_bytes is not None and figures.total_bytes:
            room = f", with {size(figures.free_bytes)} of {size(figures.total_bytes)} free"
        lines.append(f"It asked for {size(figures.requested_bytes)}{room}.")
    if figures.binding_cap_bytes is not None:
        lines.append(f"The process is capped at {_with_share(figures, figures.binding_cap_bytes)}.")
    return lines


def _with_share(figures: OomFigures, size_bytes: int) -> str:
    total = figures.total_bytes
    if not total or size_bytes < 0.01 * total:
        return size(size_bytes)
    return f"{size(size_bytes)} ({size_bytes / total:.0%} of the card)"


def _evidence(figures: OomFigures) -> list[str]:
    share, lines = partial(_with_share, figures), request_evidence(figures)
    if figures.allocated_bytes is not None:
        lines.append(f"Live tensors held {share(figures.allocated_bytes)}.")
        if figures.total_bytes and figures.allocated_bytes > figures.total_bytes:
            lines.append("That is more than the card has: Windows and WSL spill GPU memory into host RAM.")
    if figures.private_pools_bytes:
        lines.append(f"{size(figures.private_pools_bytes)} of that is in private pools, such as CUDA graphs'.")
    if figures.cached_bytes:
        lines.append(f"PyTorch's cache held {share(figures.cached_bytes)}, in blocks that could not serve the request.")
    if figures.non_torch_bytes:
        lines.append(f"This process held {share(figures.non_torch_bytes)} outside PyTorch: context, NCCL, libraries.")
    if figures.others_bytes:
        others = count(len(figures.others), "other process", "other processes")
        lines.append(f"{others} held {share(figures.others_bytes)}: {figures.name_others()}.")
    unseen = (figures.outside_bytes or 0) - (figures.non_torch_bytes or 0) - (figures.others_bytes or 0)
    if unseen > ORDINARY_OVERHEAD_BYTES:
        lines.append(f"{share(unseen)} was in use with no owner named.")
    return lines


def _unknowns(cause: str, figures: OomFigures) -> list[str]:
    if cause == "host_oom":
        return ["What filled the host's RAM."]
    if figures.source != "allocator":
        return ["Who filled the card: this error comes with no account of it."]
    if cause == "other_process" and figures.process_bytes is None and not figures.others:
        return ["Whether another process held that memory, or a library inside this one (non_torch)."]
    if cause in ("other_process", "stray_context"):
        return ["Whether the other processes are ranks of this job or someone else's."]
    if cause in ("capacity", "fragmentation"):
        return ["What the tensors were, and whether they piled up over time: at its last moment a leak looks the same."]
    if cause == "unknown" and figures.is_short_of_unowned:
        return ["What held that memory: page cache, the driver, or a process that has gone."]
    if cause == "unknown" and figures.free_bytes is not None and figures.allocated_bytes is not None:
        return ["What refused it: no cap is shown."]
    return []
