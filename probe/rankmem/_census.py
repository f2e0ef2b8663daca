"""Works out what the job's tensors are for. It runs on the job's own thread, and returns only numbers and text."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from typing import Any, Iterable, NamedTuple

from rankmem import _heap, _optimizers, _settings
from rankmem._heap import attributes
from rankmem._ledger import Ledger, bytes_of, storage_of
from rankmem._piles import Loose, Pile, graph_node, piles_of
from rankmem._settings import Settings

LOOSE_TENSORS_SECONDS = 0.5  # of CPU; tensors not reached by then pass for activations


class Parts(NamedTuple):
    """In the order of rank.proto's fields."""

    device: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    other_tensors_bytes: int
    trainable_bytes: int
    missing_state_bytes: int
    step_scratch_bytes: int
    piles: tuple[Pile, ...]


class Census(NamedTuple):
    steps: int
    parts: tuple[Parts, ...]
    parameters: int
    trainable_parameters: int
    waiting_weights_bytes: int
    settings: Settings


def take(torch: Any, steps: int, *, with_piles: bool) -> Census | None:
    found = _heap.search()
    if found is None:
        return None
    with torch._C.DisableTorchFunction():  # so that none of the job's modes and subclasses sees us
        return _Count(torch, found).census(steps, with_piles)


class _Count:
    def __init__(self, torch: Any, found: dict[str, list[Any]]) -> None:
        self._torch = torch
        self._found = found
        self._saved = _heap.only_autograd_holds(torch, found["tensor"])
        self._ledger = Ledger(torch)
        self._optimizers = _optimizers.innermost(found["optimizer"])
        self._optimized = [tensor for optimizer in self._optimizers for tensor, _ in _optimizers.optimized(optimizer)]
        declared = [tensor for tensor in found["tensor"] if self._is_parameter(tensor)]
        self._parameters = declared or self._optimized  # a job with no modules optimizes bare tensors

    def census(self, steps: int, with_piles: bool) -> Census:
        ledger = self._ledger
        self._claim_model()
        deadline = time.thread_time() + LOOSE_TENSORS_SECONDS
        loose = self._claim_loose(deadline)
        weights, trainable = self._own_shards()
        for shard in trainable:
            if shard.is_cuda:
                ledger.bytes_on[shard.get_device()]["trainable"] += bytes_of(shard)
        parts = [
            Parts(
                device=device,
                weights_bytes=sizes["weights"],
                gradients_bytes=sizes["gradients"],
                optimizer_bytes=sizes["optimizer"],
                other_tensors_bytes=sizes["other_tensors"],
                trainable_bytes=sizes["trainable"],
                missing_state_bytes=sizes["missing_state"],
                step_scratch_bytes=sizes["step_scratch"],
                piles=piles_of(loose[device], deadline + LOOSE_TENSORS_SECONDS) if with_piles else (),
            )
            for device, sizes in sorted(ledger.bytes_on.items())
        ]
        return Census(
            steps=steps,
            parts=tuple(parts),
            parameters=_count_elements(weights),
            trainable_parameters=_count_elements(trainable),
            waiting_weights_bytes=sum(bytes_of(shard) for shard in weights if not shard.is_cuda),
            settings=_settings.read(self._torch, self._found, self._optimizers, weights, trainable),
        )

    def _is_parameter(self, tensor: Any) -> bool:
        return issubclass(type(tensor), self._torch.nn.Parameter) or bool(attributes(tensor).get("_is_param"))

    def _claim_model(self) -> None:
        ledger, found = self._ledger, self._found
        for parameter in self._parameters:
            ledger.claim("weights", [parameter, attributes(parameter).get("ds_tensor")])
        for module in found["module"]:
            ledger.claim("weights", attributes(module).get("_buffers"))
        masters = [one for each in found["deepspeed_optimizer"] for one in _optimizers.claim_deepspeed(ledger, each)]
        ledger.claim("optimizer", self._optimized)  # those that are not weights are master copies of them
        for tensor in (*self._parameters, *self._optimized, *masters):
            ledger.claim("gradients", [tensor.grad if tensor.is_leaf else None, attributes(tensor).get("main_grad")])
        for parameter in found["fsdp2_parameter"]:
            ledger.claim("gradients", attributes(parameter).get("unsharded_accumulated_grad"))
        for model in found["ddp"]:
            self._count_buckets(attributes(model))
        for optimizer in self._optimizers:
            ledger.claim("optimizer", attributes(optimizer).get("state"))
            _optimizers.count_needs(ledger, optimizer, masters)

    def _count_buckets(self, ddp: dict[str, Any]) -> None:
        """DDP keeps a second copy of every gradient, which Python cannot see, unless the gradients are views of it."""
        for parameter in ddp.get("_module_parameters", ()) if "reducer" in ddp else ():
            is_the_gradient = ddp.get("gradient_as_bucket_view") and parameter.grad is not None
            if parameter.requires_grad and parameter.is_cuda and not is_the_gradient:
                self._ledger.bytes_on[parameter.get_device()]["gradients"] += bytes_of(parameter)

    def _claim_loose(self, deadline: float) -> dict[int, list[Loose]]:
        loose = defaultdict(list)
        # Those that take part in autograd go first, so that a detached view does not make an activation "other".
        for holder in sorted(self._found["tensor"], key=lambda tensor: not tensor.requires_grad):
            if time.thread_time() > deadline:
                break
            for tensor in self._ledger.plain(holder) if holder.is_cuda and id(holder) not in self._saved else ():
                node = graph_node(holder)
                size_bytes = self._ledger.claim_one("other_tensors" if node is None else "activations", tensor)
                if size_bytes and not tensor.is_nested:
                    loose[tensor.get_device()].append(Loose(tensor, tuple(tensor.shape), size_bytes, node))
        return loose

    def _own_shards(self) -> tuple[list[Any], list[Any]]:
        """This rank's share of all parameters, and of the trainable ones, without the copies that FSDP gathers."""
        copies = ("_unsharded_param", "_sharded_post_forward_param")
        gathered = {id(attributes(each).get(name)) for each in self._found["fsdp2_parameter"] for name in copies}
        own = [parameter for parameter in self._parameters if id(parameter) not in gathered]
        shards = [(shard, parameter.requires_grad) for parameter in own for shard in self._ledger.shards(parameter)]
        return [shard for shard, _ in shards], [shard for shard, trains in shards if trains]


def _count_elements(shards: Iterable[Any]) -> int:
    """A storage counts for no more than it holds, since FSDP's flat parameters overlap the ones that they replace."""
    elements: Counter[tuple[int, int]] = Counter()
    for shard in shards:
        if not shard.is_meta:
            identity, size_bytes = storage_of(shard)
            elements[identity, size_bytes // shard.element_size()] += shard.numel()
    return sum(min(number, room) for (_, room), number in elements.items())
