"""The arithmetic of parallel layouts: from a mesh's names or the user's settings to a rank's coordinates."""

from __future__ import annotations

import math
import re
from typing import Dict, Mapping, Sequence, Tuple

Coordinates = Dict[str, Tuple[int, int]]  # index and size along each axis

COORDINATES_SETTING, LAYOUT_SETTING = "RANKMEM_COORDINATES", "RANKMEM_LAYOUT"

# A mesh's names are free text. These are the ones of FSDP2, torchtitan, accelerate, transformers and DeepSpeed.
_MESH_NAMES = {
    "pp": "pp pipe pipeline pipeline_parallel",
    "tp": "tp tensor tensor_parallel",
    "dp": "dp data data_parallel batch ddp fsdp replicate shard dp_replicate dp_shard dp_shard_mod_ep dp_shard_in_ep",
    "cp": "cp context context_parallel sp sequence_parallel",
    "ep": "ep expert expert_parallel",
}
_AXIS_OF = {name: axis for axis, names in _MESH_NAMES.items() for name in names.split()}
_EXPERT_REPLICAS = {"efsdp", "edp"}
_AXIS = f"({'|'.join(_MESH_NAMES)})"


class SettingError(ValueError):
    pass


def in_mesh(position: int, names: Sequence[str], sizes: Sequence[int]) -> Coordinates:
    """The coordinates of a mesh's `position`th member. Its last dimension runs fastest."""
    names = [name.lower() for name in names]
    found: Coordinates = {}
    for name, size in reversed(list(zip(names, sizes))):
        position, index = divmod(position, size)
        if name in _AXIS_OF:  # several dimensions can make up one axis, as dp_replicate and dp_shard do
            inner_index, inner_size = found.get(_AXIS_OF[name], (0, 1))
            found[_AXIS_OF[name]] = index * inner_size + inner_index, size * inner_size
    if _EXPERT_REPLICAS.intersection(names):  # the experts' layout of the same ranks, which names only a part of dp
        found.pop("dp", None)
    return found


def real_axes(coordinates: Coordinates) -> Coordinates:
    return {axis: (index, size) for axis, (index, size) in coordinates.items() if size > 1 and 0 <= index < size}


def from_settings(env: Mapping[str, str], rank: int | None, world_size: int | None) -> Coordinates:
    """Raises SettingError, with a line for the user, if a setting makes no sense."""
    laid_out = _from_layout(env.get(LAYOUT_SETTING, ""), rank, world_size)
    return real_axes({**laid_out, **_own(env.get(COORDINATES_SETTING, ""))})


def _own(text: str) -> Coordinates:
    entries = _entries(COORDINATES_SETTING, text, r"=([0-9]{1,9})/([0-9]{1,9})", "pp=1/4,tp=0/2")
    found = {entry[1]: (int(entry[2]), int(entry[3])) for entry in entries}
    if any(index >= size for index, size in found.values()):
        raise SettingError(f"{COORDINATES_SETTING} counts from 0, so each index must be less than its size")
    return found


def _from_layout(text: str, rank: int | None, world_size: int | None) -> Coordinates:
    entries = _entries(LAYOUT_SETTING, text, r"(?:=([1-9][0-9]{0,8}))?", "pp=4,dp,tp=2")
    open_axes = sum(entry[2] is None for entry in entries)
    if open_axes > 1:
        raise SettingError(f"{LAYOUT_SETTING} may leave out the size of one axis only")
    if not entries or rank is None or (open_axes and not world_size):
        return {}
    given = math.prod(int(entry[2] or 1) for entry in entries)
    ranks = world_size or given
    if rank >= ranks or (ranks % given if open_axes else ranks != given):
        raise SettingError(f"{LAYOUT_SETTING} lays out {given} ranks, and this is rank {rank} of {world_size or '?'}")
    return in_mesh(rank, [entry[1] for entry in entries], [int(entry[2] or ranks // given) for entry in entries])


def _entries(setting: str, text: str, value: str, example: str) -> list[re.Match[str]]:
    parts = text.lower().replace(",", " ").split()
    matches = [re.fullmatch(_AXIS + value, part) for part in parts]
    entries = [match for match in matches if match]
    if len({entry[1] for entry in entries}) < len(matches):
        raise SettingError(f"{setting} should read like {example}, with each of {', '.join(_MESH_NAMES)} at most once")
    return entries
