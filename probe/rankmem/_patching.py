"""Wraps the job's functions without changing their results, exceptions or compiled graphs."""

from __future__ import annotations

import functools
from typing import Any, Callable, Optional

from rankmem import _faults
from rankmem._faults import contained, drop_own_frame
from rankmem._imports import after_import
from rankmem._peeking import loaded

Callback = Optional[Callable[..., None]]


def wrap(hook: str, owner: Any, name: str, before: Callback = None, after: Callback = None, once: bool = False) -> None:
    """Calls `before` and `after` with the arguments of each call of `owner.name`, or only of the first that returns."""
    original = getattr(owner, name, None)
    if original is None:
        _faults.missing(hook, name)
        return
    before, after = before and as_hook(hook, before), after and as_hook(hook, after)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if before is not None:
            before(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        if once and getattr(owner, name) is wrapper:  # unless other code has wrapped it since
            setattr(owner, name, original)
        if after is not None:
            after(*args, **kwargs)
        return result

    hide_from_compiler(wrapper, with_its_calls=False)
    setattr(owner, name, wrapper)


def wrap_in(hook: str, module_name: str, path: str, **how: Any) -> None:
    """`wrap` for a module's "function" or "Class.method", once the job has imported the module."""
    owner, _, name = path.rpartition(".")

    def patch(module: Any) -> None:
        wrap(hook, getattr(module, owner, None) if owner else module, name, **how)

    after_import(hook, module_name, patch)


def before_builtin(hook: str, module: Any, name: str, callback: Callable[..., None]) -> None:
    """`wrap` for a built-in function, which must still pickle by its name and not bind as a method."""
    wrap(hook, module, name, before=callback)
    wrapper = getattr(module, name)
    members = {"__call__": staticmethod(wrapper), "__reduce__": lambda self: name, "__module__": module.__name__}
    stand_in = functools.update_wrapper(type(name, (), members)(), wrapper, ("__name__", "__qualname__", "__doc__"))
    setattr(module, name, stand_in)


def after_init(hook: str, error_class: Any, callback: Callable[..., None]) -> None:
    """`wrap` for an exception's `__init__`, whose built-in original torch.compile cannot trace."""
    original, after, is_traced = error_class.__init__, as_hook(hook, callback), tracing_test()

    def init(error: BaseException, *args: Any, **kwargs: Any) -> None:
        if not is_traced():
            original(error, *args, **kwargs)
            after(error)

    hide_from_compiler(init)
    error_class.__init__ = init


def as_hook(hook: str, work: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `work` safe for the job's threads: it raises nothing, and torch.compile neither traces nor compiles it."""
    safely, is_traced = contained(hook, work), tracing_test()
    set_compiler = getattr(_compiler(), "set_eval_frame", lambda callback: None)

    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        if is_traced():  # a constant to the compiler, which then traces nothing more
            return None
        compiler = set_compiler(None)
        try:
            return safely(*args, **kwargs)
        finally:
            set_compiler(compiler)

    hide_from_compiler(uncompiled)
    return uncompiled


def tracing_test() -> Callable[[], bool]:
    """torch's function that is true only in code that torch.compile is tracing."""
    names = ("torch.compiler.is_dynamo_compiling", "torch._utils.is_compiling")
    return next(filter(None, map(loaded, names)), bool)


def hide_from_compiler(function: Callable[..., Any], *, with_its_calls: bool = True) -> None:
    """Keeps torch.compile from compiling `function` when it runs between two graphs.

    Before torch 2.7 that does not extend to what it calls.
    """
    frames = _compiler()
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if with_its_calls else actions.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)


def _compiler() -> Any:
    return getattr(getattr(loaded("torch._C"), "_dynamo", None), "eval_frame", None)
