"""Ways into the job's code that leave its results, exceptions and compiled graphs as they were."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

from rankmem._imports import drop_own_frame


def after_call(owner: Any, name: str, callback: Callable[..., None]) -> None:
    """Calls `callback` with the same arguments each time `owner.name` returns."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        with contextlib.suppress(Exception):
            callback(*args, **kwargs)
        return result

    setattr(owner, name, wrapper)


def contained(hook: Callable[..., None]) -> Callable[..., None]:
    """`hook`, unable to raise into the job."""

    def safely(*args: Any) -> None:
        with contextlib.suppress(Exception):
            hook(*args)

    return safely


def hide_from_compiler(torch: Any, function: Callable[..., Any]) -> None:
    """Keeps torch.compile from compiling `function`, or what it calls, when it runs between two graphs."""
    with contextlib.suppress(Exception):
        frames = torch._C._dynamo.eval_frame
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(function.__code__)
