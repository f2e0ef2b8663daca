"""Megatron Core."""

from __future__ import annotations

from typing import Any

from rankmem._integrations.base import Found, Integration, Listeners
from rankmem._peeking import attributes
from rankmem._storages import Storages
from rankmem._topology import Level, place_in

_GROUPS = {
    "pp": "_PIPELINE_MODEL_PARALLEL_GROUP",
    "tp": "_TENSOR_MODEL_PARALLEL_GROUP",
    "dp": "_DATA_PARALLEL_GROUP",
    "cp": "_CONTEXT_PARALLEL_GROUP",
    "ep": "_EXPERT_MODEL_PARALLEL_GROUP",
}


class Megatron(Integration):
    checkpoints_in = "megatron."

    def watch(self, listeners: Listeners) -> None:
        listeners.topology.watch_groups(Level.WHOLE_LAYOUT, "megatron.core.parallel_state", _GROUPS, place_in)

    def claim(self, storages: Storages, found: Found, tensors: list[Any]) -> list[Any]:
        storages.claim("gradients", [own.get("main_grad") for own in map(attributes, tensors) if own])
        return []
