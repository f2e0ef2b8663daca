"""torch's FSDP, in both versions."""

from __future__ import annotations

from typing import Any

from rankmem._imports import after_import
from rankmem._integrations.base import Found, Integration, Listeners
from rankmem._patching import wrap, wrap_in
from rankmem._peeking import attributes
from rankmem._storages import Storages
from rankmem._topology import HOOK, Level

_PARAMETER_MODULES = [f"torch.distributed.{each}._fsdp_param" for each in ("fsdp._fully_shard", "_composable.fsdp")]


class Fsdp(Integration):
    kinds = {
        "fsdp1": ["torch.distributed.fsdp.FullyShardedDataParallel"],
        "fsdp2_parameter": [f"{module}.FSDPParam" for module in _PARAMETER_MODULES],
    }
    phases = {"loading": r":fully_shard$"}
    gathers_weights_in = "/torch/distributed/"

    def watch(self, listeners: Listeners) -> None:
        def on_default_mesh(*args: Any, **kwargs: Any) -> None:
            if listeners.topology.group is not None:
                listeners.topology.note(Level.DATA_PARALLEL, "fsdp", {"dp": listeners.topology.group})

        def patch(module: Any) -> None:
            name = "_init_default_mesh" if hasattr(module, "_init_default_mesh") else "_init_default_fully_shard_mesh"
            wrap(HOOK, module, name, after=on_default_mesh)

        after_import(HOOK, "torch.distributed.fsdp._fully_shard._fsdp_init", patch)
        for module in _PARAMETER_MODULES:
            wrap_in("breakdown", module, "FSDPParam.__init__", after=listeners.object_made)

    def complete(self, found: Found) -> None:
        found["tensor"] += _of_each_parameter(found, "sharded_param")

    def gathered_copies(self, found: Found) -> list[Any]:
        return _of_each_parameter(found, "_unsharded_param") + _of_each_parameter(found, "_sharded_post_forward_param")

    def claim(self, storages: Storages, found: Found, tensors: list[Any]) -> list[Any]:
        storages.claim("gradients", _of_each_parameter(found, "unsharded_accumulated_grad"))
        return []

    def settings(self, found: Found) -> dict[str, Any]:
        if found["fsdp1"]:
            version, offloads = 1, getattr(attributes(found["fsdp1"][0]).get("cpu_offload"), "offload_params", False)
        elif found["fsdp2_parameter"]:
            version, offloads = 2, attributes(found["fsdp2_parameter"][0]).get("offload_to_cpu")
        else:
            return {}
        place = "cpu" if offloads else "none"
        return {"fsdp": version, "sharded_optimizer": True, "offload_optimizer": place, "offload_parameters": place}


def _of_each_parameter(found: Found, name: str) -> list[Any]:
    return [attributes(each).get(name) for each in found["fsdp2_parameter"]]
