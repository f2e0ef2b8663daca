"""Looks at what the job's threads are doing. A frame holds its tensors, so nothing here keeps one."""

from __future__ import annotations

import re
import sys
import threading
from types import FrameType, TracebackType
from typing import Callable, Iterator, NamedTuple

from rankmem._heap import no_collection

# The functions that make one pass over a model, by name and then by file.
_PASSES = {
    "_call_impl": re.compile(r"/torch/nn/modules/module\.py$"),
    "backward": re.compile(r"/torch/autograd/__init__\.py$"),
    "grad": re.compile(r"/torch/autograd/__init__\.py$"),
    "step": re.compile(r"/torch/optim/|/torch/distributed/pipelining/schedules\.py$"),
    "_exec_schedule": re.compile(r"/deepspeed/runtime/pipe/engine\.py$"),
}


class Call(NamedTuple):
    file: str
    number: int
    function: str


def own_calls() -> list[Call]:
    """Innermost first, as all stacks here are."""
    return _calls_from(sys._getframe(1))


def others_calls() -> list[Call]:
    return [call for frame in _other_frames() for call in _calls_from(frame)]


def calls_awaiting_backward() -> list[Call]:
    """Autograd's thread has no stack of the user's: that belongs to the thread that waits for it."""
    waiting = [
        frame for frame in _other_frames() if frame.f_code.co_name in ("backward", "grad", "_engine_run_backward")
    ]
    return _calls_from(waiting[0]) if waiting else []


def calls_in(traceback: TracebackType | None) -> list[Call]:
    calls = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        calls.append(Call(code.co_filename, traceback.tb_lineno or 0, code.co_name))
        traceback = traceback.tb_next
    return calls[::-1]


def is_in_same_pass() -> bool:
    """Whether a thread is still in the forward pass, backward pass or optimizer step that it was in when last asked.

    A frame's address is reused at once, so the outermost frame of a pass is marked instead. The mark only keeps a
    debugger from stopping in that one call of torch's.
    """
    is_same = False
    for innermost in _other_frames():
        for outermost in [frame for frame in _outwards(innermost) if _is_a_pass(frame)][-1:]:
            is_same |= not outermost.f_trace_lines
            outermost.f_trace_lines = False
    return is_same


def errors_in_hand(candidate: BaseException | None = None) -> list[BaseException]:
    """What each thread is handling, in an `except`, a `finally` or an `__exit__`.

    Before Python 3.10 only `candidate` can be asked about: the frame that caught it is then still running.
    """
    current: Callable[[], dict[int, object]] | None = getattr(sys, "_current_exceptions", None)
    if current is not None:
        with no_collection():
            handled = current().values()
        errors = (each[1] if isinstance(each, tuple) else each for each in handled)  # tuples until 3.12
        return [error for error in errors if isinstance(error, BaseException)]
    if candidate is None or candidate.__traceback__ is None:
        return []
    running = (frame for innermost in _other_frames() for frame in _outwards(innermost))
    return [candidate] if candidate.__traceback__.tb_frame in running else []


def _other_frames() -> list[FrameType]:
    with no_collection():  # some Pythons deadlock if one starts inside this call
        frames = sys._current_frames()
    frames.pop(threading.get_ident(), None)  # a frame that held itself would keep all its callers' tensors alive
    return list(frames.values())


def _is_a_pass(frame: FrameType) -> bool:
    files = _PASSES.get(frame.f_code.co_name)
    return files is not None and files.search(frame.f_code.co_filename) is not None


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _calls_from(frame: FrameType) -> list[Call]:
    return [Call(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name) for each in _outwards(frame)]
