"""What a leak has piled up."""

from dataclasses import dataclass

from rankmem_core.oom.breakdown import Pile
from rankmem_core.oom.context import Case

LEAST_TENSORS = 8
LEAST_STEPS = 3
LEAK_SHARE = 0.25  # of all that the rank could hold
EXPLAINING_SHARE = 0.5  # of the leak


@dataclass(frozen=True)
class Leak:
    grown_bytes: int
    pile: Pile | None


def find_leak(case: Case) -> Leak | None:
    """From the floor's rise; or from the two censuses, for a leak too quick for a trend to show."""
    if case.rise is not None and case.rise.cause == "leak":
        return Leak(case.rise.grown_bytes, _pile_behind(case, case.rise.grown_bytes))
    now, early, limit_bytes = case.parts, case.early_parts, case.limit_bytes
    if now is None or early is None or case.early_census is None or limit_bytes is None:
        return None
    steps = case.steps - case.early_census.steps
    # A KV cache, or a batch's masks, are as many tensors as the model has layers, whatever the number of steps.
    if steps < LEAST_STEPS or case.phase == "generation":
        return None
    grown_bytes = now.other_tensors_bytes - early.other_tensors_bytes
    plain = [pile for pile in now.piles if not pile.graph_nodes and pile.count >= max(LEAST_TENSORS, steps)]
    pile = max(plain, key=lambda pile: pile.size_bytes, default=None)
    if pile is None or min(grown_bytes, pile.size_bytes) < LEAK_SHARE * limit_bytes:
        return None
    return Leak(min(grown_bytes, pile.size_bytes), pile)


def _pile_behind(case: Case, grown_bytes: int) -> Pile | None:
    piles, tensors = case.parts.piles if case.parts else (), case.tensors or {}
    large = [pile for pile in piles if pile.count > 1 and pile.size_bytes >= EXPLAINING_SHARE * grown_bytes]
    if large:
        return max(large, key=lambda pile: pile.count)
    # What a graph has saved is hidden from Python, which sees only the small tensors that hold the graph.
    graphs = [pile for pile in piles if pile.graph_nodes]
    if graphs and tensors.get("activations_bytes", 0) >= EXPLAINING_SHARE * grown_bytes:
        return max(graphs, key=lambda pile: pile.graph_nodes)
    return max((pile for pile in piles if pile.count >= LEAST_TENSORS), key=lambda pile: pile.size_bytes, default=None)
