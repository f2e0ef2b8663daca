"""Ways into the job's code that leave its results, exceptions and compiled graphs as they were."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

from rankmem._containment import contained, drop_own_frame


def after_call(owner: Any, name: str, callback: Callable[..., None], *, once: bool = False) -> None:
    """Calls `callback` with the same arguments each time `owner.name` returns, or only the first time."""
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
        if once and getattr(owner, name) is wrapper:  # unless another has wrapped it since
            setattr(owner, name, original)
        contained(callback)(*args, **kwargs)
        return result

    setattr(owner, name, wrapper)


def hide_from_compiler(torch: Any, function: Callable[..., Any]) -> None:
    """Keeps torch.compile from compiling `function`, or what it calls, when it runs between two graphs."""
    with contextlib.suppress(Exception):
        frames = torch._C._dynamo.eval_frame
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(function.__code__)
