"""torch's DeviceMesh, by which FSDP2, torchtitan, accelerate and transformers lay out their ranks."""

from __future__ import annotations

import sys
from typing import Any, Sequence

from rankmem._imports import after_import
from rankmem._integrations.base import Integration, Listeners
from rankmem._layouts import in_mesh
from rankmem._patching import wrap
from rankmem._topology import HOOK, Level


class DeviceMesh(Integration):
    def watch(self, listeners: Listeners) -> None:
        topology = listeners.topology

        def note(position: int, names: Sequence[str], sizes: Sequence[int]) -> None:
            # The first mesh to name an axis is believed: torchtitan's later ones fold cp into fsdp.
            known = topology.noted.get((Level.MESH, "mesh"), {})
            topology.note(Level.MESH, "mesh", {**in_mesh(position, names, sizes), **known})

        def made(mesh: Any) -> None:
            members = mesh.mesh.flatten().tolist()
            if topology.group is not None and topology.group[0] in members:
                note(members.index(topology.group[0]), mesh.mesh_dim_names or (), mesh.mesh.shape)

        def unflattened(parent: Any, dim: int, sizes: Sequence[int], names: Sequence[str], *args: Any) -> None:
            note(parent.get_coordinate()[dim], names, sizes)

        def patch(module: Any) -> None:
            mesh, old_name = module.DeviceMesh, "_get_or_create_default_group"
            if sys.modules["torch.distributed"].is_available():  # otherwise DeviceMesh is an empty class
                # Not __init__, which every slice of a mesh runs, even in compiled code.
                wrap(HOOK, mesh, old_name if hasattr(mesh, old_name) else "_setup_world_group_and_device", after=made)
                if hasattr(mesh, "_unflatten"):
                    wrap(HOOK, mesh, "_create_unflatten_mesh", after=unflattened)

        after_import(HOOK, "torch.distributed.device_mesh", patch)
