"""The diagnosis of a monitored job's OOM: the last moment, as a log would give it, weighed against its history."""

from collections.abc import Iterator
from dataclasses import replace

from rankmem_core.forecast.trend import Trend
from rankmem_core.oom.context import Case
from rankmem_core.oom.diagnosis import (
    NEIGHBOUR_SHARE,
    Diagnosis,
    diagnose,
    diagnose_kill,
    request_evidence,
)
from rankmem_core.oom.leaks import Leak, find_leak
from rankmem_core.oom.remedies import remedies
from rankmem_core.wording import count, duration, size

_SUMMARIES = {
    "leak": "Tensors that outlive their step piled up until there was no room left.",
    "growth": "Each step needed more than the last, over a steady floor, until one did not fit.",
    "non_torch": "This process's memory outside PyTorch's allocator grew until there was no room left.",
    "other_process": "Other processes took the room on the card.",
}
_CGROUP_KILL = "The job reached its cgroup's limit on RAM, and the host's OOM killer ended a process."
_WHAT_ROSE = {
    "leak": "What stays allocated between steps",
    "growth": "A step's peak",
    "non_torch": "Memory outside the allocator",
    "other_process": "What other processes hold",
    "host_oom": "Its RAM",
}


def examine(case: Case) -> Diagnosis:
    if case.kill == "unexplained":
        diagnosis = diagnose_kill(by_oom_killer=False)
        return replace(diagnosis, evidence=tuple(_host_evidence(case)))
    if case.kill or case.figures.source == "host":
        found = diagnose_kill(by_oom_killer=True) if case.kill else diagnose(case.figures)
        evidence = (*request_evidence(case.figures), *_host_evidence(case))
        summary = _CGROUP_KILL if case.kill and case.host and case.host.in_cgroup else found.summary
        return Diagnosis(found.cause, summary, evidence, advice=remedies("host_oom", case, None))
    last_moment, leak = diagnose(case.figures, case.setup), find_leak(case)
    cause = _cause(case, last_moment.cause, leak)
    return Diagnosis(
        cause=cause,
        summary=last_moment.summary if cause == last_moment.cause else _summary(cause, case),
        evidence=tuple(_evidence(cause, case, leak)) if case.account else last_moment.evidence,
        needed_bytes=None if cause == "unknown" else case.needed_bytes,
        unknowns=last_moment.unknowns if cause == "unknown" else (),
        advice=remedies(cause, case, leak),
    )


def _cause(case: Case, last_moment: str, leak: Leak | None) -> str:
    figures, rise = case.figures, case.rise
    if last_moment == "oversized_request":
        return last_moment
    # A trend is to blame only if the request would have fitted without it. A leak also strands the cache.
    shortfall_bytes = figures.needed_bytes or 0
    if leak is not None and leak.grown_bytes + (figures.cached_bytes or 0) >= shortfall_bytes:
        return "leak"
    if rise is not None and rise.cause in _SUMMARIES and rise.grown_bytes >= shortfall_bytes:
        # Growing shapes are what cuts blocks up; if the cache would have served, the job need not shrink.
        return last_moment if (rise.cause, last_moment) == ("growth", "fragmentation") else rise.cause
    if figures.source != "allocator" and figures.total_bytes:
        others_bytes = figures.bytes_held_by("neighbour") + figures.bytes_held_by("sibling")
        if others_bytes >= max(NEIGHBOUR_SHARE * figures.total_bytes, figures.non_torch_bytes or 0):
            return "other_process"
    if last_moment == "fragmentation" and case.model_excess_bytes:
        return "capacity"
    return last_moment


def _summary(cause: str, case: Case) -> str:
    if cause == "capacity":
        return "The weights, gradients and optimizer's state alone do not fit on the card."
    source = case.figures.source
    return _SUMMARIES[cause] + ("" if source == "allocator" else f" It was {source} that then failed to allocate.")


def _evidence(cause: str, case: Case, leak: Leak | None) -> Iterator[str]:
    figures = case.figures
    yield from request_evidence(figures)
    if figures.requested_bytes is None and figures.free_bytes is not None:
        yield f"The error gives no size; {size(figures.free_bytes)} of the card was free just after it."
    if case.rise is not None:
        yield _describe_rise(case.rise)
    if cause == "leak" and leak is not None:
        yield from _leak_evidence(case, leak)
    if figures.private_pools_bytes:
        yield f"CUDA graphs keep {size(figures.private_pools_bytes)} for their replays, which counts as activations."
    is_large_enough = 0 < (figures.requested_bytes or 0) <= (figures.cached_bytes or 0)
    if figures.cached_bytes and (cause == "fragmentation" or is_large_enough):
        largest = "" if case.largest_free_bytes is None else f", the largest of {size(case.largest_free_bytes)}"
        pinned = " A leaked tensor can pin the larger block that it was cut from." if cause == "leak" else ""
        yield f"PyTorch's cache held {size(figures.cached_bytes)} in pieces that could not serve it{largest}.{pinned}"
    if cause == "non_torch" and figures.non_torch_bytes:
        yield f"This process held {size(figures.non_torch_bytes)} outside PyTorch: context, NCCL, libraries."
    if strays := figures.stray_contexts:
        contexts = count(len(strays), "context")
        yield f"{contexts} of the job's processes that work elsewhere held {size(figures.bytes_held_by('stray'))}."
    if len(figures.others) > len(strays):
        yield f"Also on the card: {figures.name_others(roles=('neighbour', 'sibling'))}."
    if cause == "capacity":
        yield from _model_evidence(case)


def _describe_rise(rise: Trend) -> str:
    span, pace = duration(rise.seconds), f"{size(rise.bytes_per_second)} a second"
    if rise.steps and rise.bytes_per_step is not None:
        span, pace = f"{count(rise.steps, 'step')} ({span})", f"{size(rise.bytes_per_step)} a step"
    return f"{_WHAT_ROSE[rise.cause]} rose by {size(rise.grown_bytes)} over {span}, lately by {pace}."


def _leak_evidence(case: Case, leak: Leak) -> Iterator[str]:
    if (case.rise is None or case.rise.cause != "leak") and case.early_census is not None:
        yield f"Tensors outside the model grew by {size(leak.grown_bytes)} since step {case.early_census.steps}."
    if pile := leak.pile:
        graphs = f"autograd graphs of at least {count(pile.graph_nodes, 'operation')}, with all that those saved"
        holding = graphs if pile.graph_nodes else "no autograd graph"
        yield f"What piled up: {pile.describe()}, {size(pile.size_bytes)} in all, holding {holding}."


def _model_evidence(case: Case) -> Iterator[str]:
    model, model_bytes, limit_bytes = case.model, case.model_bytes, case.limit_bytes
    if model is None or limit_bytes is None:
        return
    if case.unloaded_bytes:
        yield f"Another {size(case.unloaded_bytes)} of weights had not reached the card."
    if case.model_excess_bytes:
        sizes = {"weights": model.weights_bytes, "gradients": model.gradients_bytes, "state": model.optimizer_bytes}
        listed = ", ".join(f"{name} {size(size_bytes)}" for name, size_bytes in sizes.items() if size_bytes)
        yield f"With no batch at all it needs {size(model_bytes)} ({listed}), and can have {size(limit_bytes)}."
    elif case.phase == "loading":
        yield "The model was still being built or loaded, so it may need far more than this request."
    elif model_bytes:
        room = size(limit_bytes - model_bytes)
        yield f"Weights, gradients and the optimizer's state take {size(model_bytes)}, leaving {room} for the rest."


def _host_evidence(case: Case) -> Iterator[str]:
    if case.figures.source == "worker":
        yield "The process that was killed was one of its DataLoader workers."
    if case.kill == "oom_killer":
        yield "The kernel counted an OOM kill as it died."
    if host := case.host:
        used = "" if host.used_bytes is None else f"it held {size(host.used_bytes)} of RAM, and "
        place = "its cgroup's" if host.in_cgroup else "the node's"
        yield f"When last seen, {used}{size(host.available_bytes)} of {place} {size(host.limit_bytes)} was available."
    if case.rise is not None:
        yield _describe_rise(case.rise)
