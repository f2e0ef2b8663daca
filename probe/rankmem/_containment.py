"""Keeps the probe's errors out of the job, and its frames out of the job's errors."""

from __future__ import annotations

import sys

from rankmem import _faults

TYPE_CHECKING = False  # importing typing would cost every attached Python several milliseconds
if TYPE_CHECKING:
    from typing import Any, Callable, TypeVar

    Result = TypeVar("Result")


def contained(hook: str, work: Callable[..., Result]) -> Callable[..., Result | None]:
    """`work`, returning None where it would raise. That counts as a fault of `hook`."""

    def safely(*args: Any, **kwargs: Any) -> Result | None:
        try:
            return work(*args, **kwargs)
        except Exception as error:
            if _is_from_signal_handler(error):
                raise
            _faults.failing(hook, error)
            return None

    return safely


def drop_own_frame(error: BaseException) -> None:
    """Takes the catching frame out of a traceback. Before Python 3.11 a bare `raise` puts it back."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next


def _is_from_signal_handler(error: Exception) -> bool:
    """Python runs the job's handlers wherever its main thread happens to be. What they raise is for the job."""
    signal = sys.modules.get("signal")
    if signal is None:
        return False
    handlers = [_code_of(each) for each in map(signal.getsignal, signal.valid_signals()) if callable(each)]
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_code not in handlers:
        traceback = traceback.tb_next
    return traceback is not None


def _code_of(handler: Any) -> object:
    function = getattr(handler, "func", handler)  # of a functools.partial
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
