"""Notes the rank's coordinates as each framework sets them up, on the job's own thread.

Only numbers are kept, so nothing stays alive and they outlast destroy_process_group. Only set-up code is wrapped,
which no training step and no compiled graph runs.
"""

from __future__ import annotations

import sys
from typing import Any, Callable, Sequence

from rankmem._imports import after_import
from rankmem._layouts import Coordinates, in_mesh, real_axes
from rankmem._patching import wrap, wrap_in

HOOK = "topology"
_TRAINERS = ("fsdp", "deepspeed", "mesh", "deepspeed_pipeline", "megatron", "pipelining")  # the later knows better
_MEGATRON_GROUPS = {
    "pp": "_PIPELINE_MODEL_PARALLEL_GROUP",
    "tp": "_TENSOR_MODEL_PARALLEL_GROUP",
    "dp": "_DATA_PARALLEL_GROUP",
    "cp": "_CONTEXT_PARALLEL_GROUP",
    "ep": "_EXPERT_MODEL_PARALLEL_GROUP",
}
_VLLM_GROUPS = {"pp": "_PP", "tp": "_TP", "dp": "_DP", "cp": "_PCP", "ep": "_EP"}


class Frameworks:
    def __init__(self) -> None:
        # The probe's thread reads these two, so they are replaced and never changed.
        self.coordinates: Coordinates = {}
        self.group: tuple[int, int] | None = None  # rank and size in torch.distributed
        self._said: dict[str, Coordinates] = {}

    def watch(self) -> None:
        after_joining(self._world)
        after_import(HOOK, "megatron.core.parallel_state", lambda state: _watch_state(state, self._megatron))
        after_import(HOOK, "vllm.distributed.parallel_state", lambda state: _watch_state(state, self._vllm))
        for module, path, callback in (
            ("torch.distributed.pipelining.stage", "_PipelineStageBase.__init__", self._stage),
            ("deepspeed.runtime.pipe.topology", "PipelineParallelGrid.__init__", self._deepspeed_grid),
            ("deepspeed.runtime.engine", "DeepSpeedEngine._configure_distributed_model", self._deepspeed_engine),
        ):
            wrap_in(HOOK, module, path, after=callback)
        after_import(HOOK, "torch.distributed.device_mesh", self._watch_meshes)
        after_import(HOOK, "torch.distributed.fsdp._fully_shard._fsdp_init", self._watch_default_mesh)

    def _watch_default_mesh(self, module: Any) -> None:
        name = "_init_default_mesh" if hasattr(module, "_init_default_mesh") else "_init_default_fully_shard_mesh"
        wrap(HOOK, module, name, after=self._default_fsdp_mesh)

    def _watch_meshes(self, module: Any) -> None:
        mesh = module.DeviceMesh
        if not sys.modules["torch.distributed"].is_available():
            return  # it is an empty class then
        # Not DeviceMesh.__init__, which every slice of a mesh runs, even in compiled code.
        old_name = "_get_or_create_default_group"
        wrap(HOOK, mesh, old_name if hasattr(mesh, old_name) else "_setup_world_group_and_device", after=self._mesh)
        if hasattr(mesh, "_unflatten"):
            wrap(HOOK, mesh, "_create_unflatten_mesh", after=self._unflattened_mesh)

    def _note(self, source: str, coordinates: Coordinates) -> None:
        self._said[source] = coordinates
        merged = {axis: place for trainer in _TRAINERS for axis, place in self._said.get(trainer, {}).items()}
        # Where vLLM generates for a trainer in the same process, the job's layout is the trainer's.
        self.coordinates = real_axes(merged or self._said.get("vllm", {}))

    def _world(self, rank: int, size: int) -> None:
        self._said, self.coordinates, self.group = {}, {}, (rank, size)  # a new world is laid out afresh

    def _megatron(self, state: Any) -> None:
        groups = {axis: getattr(state, name, None) for axis, name in _MEGATRON_GROUPS.items()}
        self._note("megatron", {axis: _place_in(group) for axis, group in groups.items() if group is not None})

    def _vllm(self, state: Any) -> None:
        groups = {axis: getattr(state, name, None) for axis, name in _VLLM_GROUPS.items()}
        self._note("vllm", {axis: (group.rank_in_group, group.world_size) for axis, group in groups.items() if group})

    def _stage(self, stage: Any, *args: Any, **kwargs: Any) -> None:
        self._note("pipelining", {"pp": (stage.group_rank, stage.group_size)})  # a rank can own several stage_indexes

    def _mesh(self, mesh: Any) -> None:
        members = mesh.mesh.flatten().tolist()
        if self.group is not None and self.group[0] in members:
            self._note_mesh(members.index(self.group[0]), mesh.mesh_dim_names or (), mesh.mesh.shape)

    def _unflattened_mesh(self, parent: Any, dim: int, sizes: Sequence[int], names: Sequence[str], *args: Any) -> None:
        self._note_mesh(parent.get_coordinate()[dim], names, sizes)

    def _note_mesh(self, position: int, names: Sequence[str], sizes: Sequence[int]) -> None:
        # The first mesh to name an axis is believed: torchtitan's later ones fold cp into fsdp.
        self._note("mesh", {**in_mesh(position, names, sizes), **self._said.get("mesh", {})})

    def _default_fsdp_mesh(self, *args: Any, **kwargs: Any) -> None:
        if self.group is not None:
            self._note("fsdp", {"dp": self.group})

    def _deepspeed_grid(self, grid: Any, *args: Any, **kwargs: Any) -> None:
        self._note(
            "deepspeed_pipeline",
            {
                "pp": (grid.get_stage_id(), grid.pipe_parallel_size),
                "tp": (grid.get_slice_parallel_rank(), grid.slice_parallel_size),
                "dp": (grid.get_data_parallel_rank(), grid.data_parallel_size),
            },
        )

    def _deepspeed_engine(self, engine: Any, *args: Any, **kwargs: Any) -> None:
        # Only attributes are read: the getters in deepspeed.utils.groups can create a group, which is a collective.
        found = {} if engine.data_parallel_group is None else {"dp": _place_in(engine.data_parallel_group)}
        if engine.expert_parallel_group:  # one for each size that the model's layers use
            found["ep"] = max(map(_place_in, engine.expert_parallel_group.values()), key=lambda place: place[1])
        self._note("deepspeed", found)


def after_joining(callback: Callable[[int, int], None]) -> None:
    """Calls `callback` with the rank and the world's size, each time the process joins a default process group."""

    def joined(group: Any) -> None:
        if group is not None:
            callback(*_place_in(group))

    def watch(c10d: Any) -> None:
        # The last thing that init_process_group does; wrapping that would put the probe in its warnings and errors.
        wrap(HOOK, c10d, "_update_default_pg", after=joined)
        if c10d.is_initialized():
            joined(c10d._get_default_group())

    after_import(HOOK, "torch.distributed.distributed_c10d", watch)


def _watch_state(state: Any, read: Any) -> None:
    wrap(HOOK, state, "initialize_model_parallel", after=lambda *args, **kwargs: read(state))
    read(state)  # attach() may have come late


def _place_in(group: Any) -> tuple[int, int]:
    return group.rank(), group.size()
