"""Runs a callback once the job has imported a module. It never imports one itself."""

from __future__ import annotations

import sys

from rankmem._faults import contained, drop_own_frame

TYPE_CHECKING = False  # importing typing would cost every attached Python several milliseconds
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable


def after_import(hook: str, name: str, callback: Callable[[Any], None]) -> None:
    callback, module = contained(hook, callback), sys.modules.get(name)
    if module is not None:
        callback(module)
        return
    _finder.waiting.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = {}
        self._searching: set[str] = set()  # other import hooks delegate too, and may ask us again

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _NotifyingLoader(spec)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(name)


class _NotifyingLoader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = module.__loader__ = self._loader
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            drop_own_frame(error)
            raise
        for callback in _finder.waiting.pop(self._spec.name, []):
            callback(module)


_finder = _Finder()
