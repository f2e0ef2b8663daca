"""Works out what the job's tensors are for. It returns only numbers and text."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from typing import Any, Iterable, Mapping, NamedTuple

from rankmem import _heap, _optimizers, _settings
from rankmem._heap import Found, attributes
from rankmem._ledger import Ledger, Shard, bytes_of, shard_of
from rankmem._piles import Loose, Pile, graph_node, piles_of
from rankmem._settings import Settings

LOOSE_TENSORS_SECONDS = 0.5  # of CPU; tensors not reached by then pass for activations


class Parts(NamedTuple):
    """In the order of rank.proto's fields."""

    device: int
    weights_bytes: int = 0
    gradients_bytes: int = 0
    optimizer_bytes: int = 0
    other_tensors_bytes: int = 0
    trainable_bytes: int = 0
    missing_state_bytes: int = 0
    step_scratch_bytes: int = 0
    piles: tuple[Pile, ...] = ()


class Census(NamedTuple):
    steps: int
    parts: tuple[Parts, ...]
    parameters: int
    trainable_parameters: int
    waiting_weights_bytes: int
    settings: Settings


def of_heap(torch: Any, found: Found, steps: int) -> Census:
    """From a search of the heap, which finds the tensors outside the model too."""
    with torch._C.DisableTorchFunction():  # so that none of the job's modes and subclasses sees us
        saved = _heap.only_autograd_holds(torch, found["tensor"])
        count = _Count(torch, found)
        cards = count.claim_model(with_needs=True)
        deadline = time.thread_time() + LOOSE_TENSORS_SECONDS
        loose = count.claim_loose(saved, deadline)
        piles = {device: piles_of(loose[device], deadline + LOOSE_TENSORS_SECONDS) for device in loose}
        return _filled(count.outline(), steps, cards, piles)


def of_model(torch: Any, found: Found, steps: int) -> Census:
    """From its modules and optimizers, in the middle of a step."""
    with torch._C.DisableTorchFunction():
        count = _Count(torch, found)
        return _filled(count.outline(), steps, count.claim_model(with_needs=True), {})


def outline(torch: Any, found: Found) -> Census:
    """The half of a census that no step changes: the parameters and the settings."""
    with torch._C.DisableTorchFunction():
        return _Count(torch, found).outline()


def at_step_end(torch: Any, found: Found, outline: Census, steps: int, floors: Mapping[int, int]) -> Census:
    """The other half. What `floors` hold beyond the model is kept between steps."""
    with torch._C.DisableTorchFunction():
        cards = _Count(torch, found).claim_model(with_needs=False)
    for device, floor_bytes in floors.items():
        cards[device]["other_tensors"] = max(0, floor_bytes - _model_bytes(cards[device]))
    return _filled(outline, steps, cards, {})


def model_bytes(torch: Any, found: Found) -> tuple[int, dict[int, int]]:
    """Its weights in all, and on each card those with their gradients and the optimizer's state."""
    with torch._C.DisableTorchFunction():
        cards = _Count(torch, found).claim_model(with_needs=False)
    return sum(sizes["weights"] for sizes in cards.values()), {each: _model_bytes(cards[each]) for each in cards}


def _model_bytes(sizes: Counter[str]) -> int:
    return sizes["weights"] + sizes["gradients"] + sizes["optimizer"]


def _filled(
    outline: Census, steps: int, cards: Mapping[int, Counter[str]], piles: Mapping[int, tuple[Pile, ...]]
) -> Census:
    outlined = {parts.device: parts for parts in outline.parts}
    parts = (
        outlined.get(device, Parts(device))._replace(
            weights_bytes=sizes["weights"],
            gradients_bytes=sizes["gradients"],
            optimizer_bytes=sizes["optimizer"],
            other_tensors_bytes=sizes["other_tensors"],
            missing_state_bytes=sizes["missing_state"],
            step_scratch_bytes=sizes["step_scratch"],
            piles=piles.get(device, ()),
        )
        for device, sizes in sorted(cards.items())
    )
    return outline._replace(steps=steps, parts=tuple(parts))


class _Count:
    def __init__(self, torch: Any, found: Found) -> None:
        self._torch = torch
        self._found = found
        self._ledger = Ledger(torch)
        self._optimizers = _optimizers.innermost(found["optimizer"])
        self._optimized = [tensor for optimizer in self._optimizers for tensor, _ in _optimizers.optimized(optimizer)]
        declared = [tensor for tensor in found["tensor"] if self._is_parameter(tensor)]
        self._parameters = declared or self._optimized  # a job with no modules optimizes bare tensors

    def outline(self) -> Census:
        weights, trainable = self._own_shards()
        trainable_bytes: Counter[int] = Counter()
        for shard in trainable:
            trainable_bytes[shard.device] += shard.size_bytes
        return Census(
            steps=0,
            parts=tuple(Parts(device, trainable_bytes=size_bytes) for device, size_bytes in trainable_bytes.items()),
            parameters=_count_elements(weights),
            trainable_parameters=_count_elements(trainable),
            waiting_weights_bytes=sum(shard.size_bytes for shard in weights if shard.device < 0),
            settings=_settings.read(self._torch, self._found, self._optimizers, weights, trainable),
        )

    def _is_parameter(self, tensor: Any) -> bool:
        return issubclass(type(tensor), self._torch.nn.Parameter) or bool(attributes(tensor).get("_is_param"))

    def claim_model(self, *, with_needs: bool) -> dict[int, Counter[str]]:
        """Returns the bytes of each part on each card. The needs are what the optimizers have yet to allocate."""
        ledger, found = self._ledger, self._found
        extras = [own for own in map(attributes, self._parameters) if own]
        ledger.claim("weights", [self._parameters, [own.get("ds_tensor") for own in extras]])
        ledger.claim("weights", [attributes(module).get("_buffers") for module in found["module"]])
        masters = [one for each in found["deepspeed_optimizer"] for one in _optimizers.claim_deepspeed(ledger, each)]
        declared = set(map(id, self._parameters))
        copies = [tensor for tensor in self._optimized if id(tensor) not in declared]  # master copies of the weights
        ledger.claim("optimizer", copies)
        ledger.claim("gradients", [tensor.grad for tensor in (*self._parameters, *copies, *masters) if tensor.is_leaf])
        ledger.claim("gradients", [own.get("main_grad") for own in (*extras, *map(attributes, copies))])
        ledger.claim(
            "gradients", [attributes(each).get("unsharded_accumulated_grad") for each in found["fsdp2_parameter"]]
        )
        for model in found["ddp"]:
            self._count_buckets(attributes(model))
        for optimizer in self._optimizers:
            ledger.claim("optimizer", attributes(optimizer).get("state"))
            if with_needs:
                _optimizers.count_needs(ledger, optimizer, masters)
        return ledger.bytes_on

    def _count_buckets(self, ddp: dict[str, Any]) -> None:
        """DDP keeps a second copy of every gradient, which Python cannot see, unless the gradients are views of it."""
        for parameter in ddp.get("_module_parameters", ()) if "reducer" in ddp else ():
            is_the_gradient = ddp.get("gradient_as_bucket_view") and parameter.grad is not None
            if parameter.requires_grad and parameter.is_cuda and not is_the_gradient:
                self._ledger.bytes_on[parameter.get_device()]["gradients"] += bytes_of(parameter)

    def claim_loose(self, saved: set[int], deadline: float) -> dict[int, list[Loose]]:
        loose = defaultdict(list)
        # Those that take part in autograd go first, so that a detached view does not make an activation "other".
        for holder in sorted(self._found["tensor"], key=lambda tensor: not tensor.requires_grad):
            if time.thread_time() > deadline:
                break
            for tensor in self._ledger.plain(holder) if holder.is_cuda and id(holder) not in saved else ():
                node = graph_node(holder)
                size_bytes = self._ledger.claim("other_tensors" if node is None else "activations", tensor)
                if size_bytes and not tensor.is_nested:
                    loose[tensor.get_device()].append(Loose(tensor, tuple(tensor.shape), size_bytes, node))
        return loose

    def _own_shards(self) -> tuple[list[Shard], list[Shard]]:
        """This rank's share of all parameters, and of the trainable ones, without the copies that FSDP gathers."""
        copies = ("_unsharded_param", "_sharded_post_forward_param")
        gathered = {id(attributes(each).get(name)) for each in self._found["fsdp2_parameter"] for name in copies}
        own = [parameter for parameter in self._parameters if id(parameter) not in gathered]
        frozen = list(map(shard_of, self._ledger.shards(each for each in own if not each.requires_grad)))
        trainable = list(map(shard_of, self._ledger.shards(each for each in own if each.requires_grad)))
        return frozen + trainable, trainable


def _count_elements(shards: Iterable[Shard]) -> int:
    """A storage counts for no more than it holds, since FSDP's flat parameters overlap the ones that they replace."""
    elements: dict[tuple[int, int], int] = defaultdict(int)
    for shard in shards:
        elements[shard.storage] += shard.size_bytes // shard.element_bytes
    return sum(min(number, room) for (_, room), number in elements.items())
