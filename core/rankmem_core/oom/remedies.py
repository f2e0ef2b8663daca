"""Advice that fits one job, from what its post-mortem knows. What that cannot improve on comes from `advice`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankmem_core.oom.advice import advise, free_stray_contexts
from rankmem_core.oom.context import Case
from rankmem_core.oom.leaks import Leak
from rankmem_core.oom.savings import ways_to_shrink
from rankmem_core.wording import size

ADVICE_LIMIT = 4


def remedies(cause: str, case: Case, leak: Leak | None) -> tuple[str, ...]:
    return tuple(_remedies(cause, case, leak))[:ADVICE_LIMIT]


def _remedies(cause: str, case: Case, leak: Leak | None) -> Iterator[str]:
    figures, has_risen = case.figures, case.rise is not None and case.rise.cause == cause
    if cause == "leak" and leak is not None:
        yield _stop_leak(leak)
        if not case.snapshot:
            yield "To see which line allocates them, set RANKMEM_SNAPSHOT_DIR, and open the file in PyTorch's viewer."
    elif cause == "growth":
        yield from _stop_growth(case)
    elif cause == "capacity" or (cause == "unknown" and not case.account):
        yield from _shrink(case)
    elif cause == "stray_context":
        yield free_stray_contexts(figures)
    elif cause == "other_process" and figures.others:
        yield from _clear_card(case)
    elif cause == "non_torch" and has_risen:
        yield (
            "Find the library in this process that keeps allocating on the card, and release what it makes: "
            "process groups, cuFFT or cuDNN plans, CUDA graphs, an extension's own cudaMalloc."
        )
    elif cause == "non_torch" and figures.source != "allocator" and case.account:
        yield from _leave_room(case)
    else:
        if cause == "host_oom" and has_risen:
            yield (
                "Find what keeps filling RAM: a list of outputs or samples, a cache, DataLoader workers that copy "
                "the data set as they read it. More RAM only puts this off."
            )
        yield from advise(cause, figures, case.setup)


def _shrink(case: Case) -> Sequence[str]:
    return ways_to_shrink(case) or advise("capacity", case.figures, case.setup)


def _stop_leak(leak: Leak) -> str:
    pile = leak.pile
    if pile is None:
        return (
            "Find the list, dict or cache that keeps tensors from step to step, and keep x.item() or "
            f"x.detach().cpu() instead. That frees at least {size(leak.grown_bytes)}."
        )
    if pile.graph_nodes:
        return (
            f"Cut the graph off the {pile.describe()} that the job keeps: keep x.item() or x.detach().cpu(), and "
            f"evaluate under torch.no_grad(). That frees at least {size(leak.grown_bytes)}."
        )
    return (
        f"Find the list, dict or cache that holds {pile.describe()}, and drop them or move them to the CPU as "
        f"they come. That frees {size(pile.size_bytes)}."
    )


def _stop_growth(case: Case) -> Iterator[str]:
    fitted = f" Those of step {case.steps} still fitted." if case.steps else ""
    yield f"Put a limit on what grows from step to step: the length of the inputs, or the size of the batch.{fitted}"
    yield from ways_to_shrink(case, keep_batch=True)


def _clear_card(case: Case) -> Iterator[str]:
    figures = case.figures
    neighbours_bytes, siblings_bytes = figures.bytes_held_by("neighbour"), figures.bytes_held_by("sibling")
    ways = {
        f"Move the job to a free card, or have {figures.name_others(roles=('neighbour',))} stopped.": neighbours_bytes,
        "Give each rank its own card: torch.cuda.set_device(local_rank), before it builds the model.": siblings_bytes,
    }
    for way, freed_bytes in sorted(ways.items(), key=lambda item: -item[1]):
        if freed_bytes:
            yield f"{way} That frees {size(freed_bytes)}."
    yield from ways_to_shrink(case)[:1] if neighbours_bytes or siblings_bytes else _shrink(case)


def _leave_room(case: Case) -> Iterator[str]:
    figures = case.figures
    source, cached_bytes, free_bytes = figures.source, figures.cached_bytes or 0, figures.free_bytes or 0
    total_bytes = figures.total_bytes or 0
    if cached_bytes > max(free_bytes, total_bytes // 100):
        yield (
            f"Call torch.cuda.empty_cache() before the call that fails: {source} cannot use PyTorch's cache. "
            f"That gives it up to {size(cached_bytes)}."
        )
    if source == "CUDA" and free_bytes > total_bytes // 10:
        yield "The card had room, so try pin_memory=False: a failure to pin host memory reads the same."
    if (figures.non_torch_bytes or 0) > max(figures.allocated_bytes or 0, total_bytes // 10):
        yield from advise("non_torch", replace(figures, source="allocator"), case.setup)
    else:
        yield f"Leave {source} room: make its first call, such as one collective, before the model fills the card."
        yield from _shrink(case)
