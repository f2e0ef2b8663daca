"""The rank's parallel coordinates: what its framework says, and for other axes what the user's settings do."""

from __future__ import annotations

import functools
import os

from rankmem import _faults, _identity, _layouts, _process
from rankmem._frameworks import Frameworks

_frameworks = Frameworks()
_print_once = functools.lru_cache(maxsize=16)(_faults.print_line)


def watch_frameworks() -> None:
    _frameworks.watch()


def coordinates() -> _layouts.Coordinates:
    """Index and size along each axis that is known so far."""
    return {**_from_settings(), **_frameworks.coordinates}


def _from_settings() -> _layouts.Coordinates:
    env = os.environ  # read each time, since a job may set its own coordinates once it knows them
    if _layouts.LAYOUT_SETTING not in env and _layouts.COORDINATES_SETTING not in env:
        return {}
    _, rank, world_size = _identity.launched_as(env, _process.spawn_index(), _frameworks.group)
    try:
        return _layouts.from_settings(env, rank, world_size)
    except _layouts.SettingError as error:
        _print_once(f"ignoring the layout settings: {error}")
        return {}
