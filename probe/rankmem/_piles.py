"""Groups like tensors, to say what a leak has piled up."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from typing import Any, Iterator, NamedTuple

from rankmem._ledger import name_of

LARGEST_PILES = 3
COMMON_SHAPE_SHARE = 0.8  # of a group's tensors; the odd ones out are then something else
GRAPH_NODES_LIMIT = 50_000


class Pile(NamedTuple):
    """In the order of rank.proto's fields."""

    tensors: int
    size_bytes: int
    shape: str
    dtype: str
    graph_nodes: int


class Loose(NamedTuple):
    """A tensor that is no weight, gradient or optimizer state."""

    tensor: Any
    shape: tuple[int, ...]
    size_bytes: int
    node: Any  # its place in an autograd graph, or None


def graph_node(tensor: Any) -> Any:
    if not tensor.requires_grad:
        return None
    base = tensor._base  # a view's own grad_fn may be rebuilt by the asking
    return (tensor if base is None else base).grad_fn


def piles_of(loose: list[Loose], deadline: float) -> tuple[Pile, ...]:
    alike = defaultdict(list)
    for one in loose:
        width = one.shape[-1] if len(one.shape) > 1 else None  # batch and length may vary within a pile
        alike[one.tensor.dtype, len(one.shape), width, one.node is None].append(one)
    groups = [group for members in alike.values() for group in _split_off_odd_ones(members)]
    seen: set[Any] = set()
    # Graphs share nodes, and the many tensors of a leak have the better claim to them.
    piles = [_pile(group, _count_nodes(group, seen, deadline)) for group in sorted(groups, key=len, reverse=True)]
    chosen = sorted(piles, key=lambda pile: -pile.size_bytes)[:LARGEST_PILES]
    chosen += [pile for pile in sorted(piles, key=lambda pile: -pile.graph_nodes)[:1] if pile.graph_nodes]
    return tuple(dict.fromkeys(chosen))


def _split_off_odd_ones(members: list[Loose]) -> Iterator[list[Loose]]:
    shape, number = Counter(one.shape for one in members).most_common(1)[0]
    if COMMON_SHAPE_SHARE * len(members) <= number < len(members):
        yield [one for one in members if one.shape == shape]
        yield [one for one in members if one.shape != shape]
    else:
        yield members


def _pile(group: list[Loose], graph_nodes: int) -> Pile:
    sizes = [str(set(axis).pop()) if len(set(axis)) == 1 else "*" for axis in zip(*(one.shape for one in group))]
    size_bytes = sum(one.size_bytes for one in group)
    shape = f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"
    return Pile(len(group), size_bytes, shape, name_of(group[0].tensor.dtype), graph_nodes)


def _count_nodes(group: list[Loose], seen: set[Any], deadline: float) -> int:
    """Saved tensors are left alone: unpacking one can recompute a checkpoint, or fetch it from the CPU."""
    if group[0].node is None:
        return 0
    before, waiting = len(seen), [one.node for one in group]
    while waiting and len(seen) < GRAPH_NODES_LIMIT and time.thread_time() < deadline:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return max(1, len(seen) - before)
