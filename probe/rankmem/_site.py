"""Where in the job an OOM came: the phase, and the user's own line. Of a frame it reads only the code and the line."""

from __future__ import annotations

import os
import re
import sys
import threading
from types import FrameType, TracebackType
from typing import Iterable, NamedTuple

_PROBE, _STANDARD_LIBRARY = os.path.dirname(__file__) + os.sep, os.path.dirname(os.__file__) + os.sep
_GENERATED = re.compile(r"^<(?!string>|stdin>|ipython-input)|torchinductor_")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/")

# Each is matched against "file:function". A backward pass may run forward code, and a closure runs both inside the
# optimizer, so the order matters.
_BACKWARD = re.compile(r"/torch/autograd/\w+\.py:(?:backward|grad|_engine_run_backward)$")
_PHASES = {
    "backward": _BACKWARD,
    "generation": re.compile(r":(?:generate|generate_text|generate_tokens|beam_search)$"),
    "evaluation": re.compile(r":(?:evaluate|evaluation_loop|validate|(?:eval|validation|test|predict(?:ion)?)_step)$"),
    "forward": re.compile(r"/torch/nn/modules/module\.py:_call_impl$|:forward$"),
    "optimizer": re.compile(r"/torch/optim/|/deepspeed/runtime/.*:(?:step|_take_model_step)$|/optim\w*/.*:step$"),
    "loading": re.compile(
        r":(?:from_pretrained|load_state_dict|load_checkpoint|load_file)$|/torch/serialization\.py:"
        r"|/torch/nn/.*:(?:__init__|_apply)$|/deepspeed/__init__\.py:initialize$|:fully_shard$"
    ),
}
_SHARDING = re.compile(r"/(?:torch/distributed|deepspeed)/")


class Call(NamedTuple):
    file: str
    number: int
    function: str


def stack_of_job(in_backward: bool) -> list[Call]:
    """Innermost first. Autograd's thread has no stack of the user's: that belongs to the thread that waits for it."""
    own = _calls_from(sys._getframe(1))
    if not in_backward or _matches(_BACKWARD, own):
        return own
    return own + next((calls for calls in _other_stacks() if _matches(_BACKWARD, calls)), [])


def stack_of_error(traceback: TracebackType | None) -> list[Call]:
    calls = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        calls.append(Call(code.co_filename, traceback.tb_lineno or 0, code.co_name))
        traceback = traceback.tb_next
    return calls[::-1]


def users_line(calls: list[Call], torch_folder: str) -> Call | None:
    """The innermost call outside installed packages; for a job that is itself installed, outside torch."""
    machinery = (_PROBE, torch_folder + os.sep)
    outside = [call for call in calls if not call.file.startswith(machinery) and not _GENERATED.search(call.file)]
    installed = [call for call in outside if _INSTALLED.search(call.file)]
    own = [call for call in outside if call not in installed and not call.file.startswith(_STANDARD_LIBRARY)]
    return next((call._replace(file=_from_working_folder(call.file)) for call in own + installed), None)


def _from_working_folder(path: str) -> str:
    try:
        folder = os.path.join(os.getcwd(), "")
    except OSError:
        return path
    return path[len(folder) :] if path.startswith(folder) and folder != os.sep else path


def phase(calls: list[Call], *, records_graph: bool | None, has_graph: bool | None) -> str:
    """`has_graph`: autograd has recorded something since the last step. Both are None once the stack has unwound."""
    named = next((name for name, sign in _PHASES.items() if _matches(sign, calls)), "")
    # Sharding frameworks gather weights under no_grad before a training step has recorded anything.
    if named == "forward" and records_graph is False and not has_graph and not _matches(_SHARDING, calls[:6]):
        return "evaluation"
    return named or ("forward" if has_graph else "")  # a loss function is outside every module


def _matches(sign: re.Pattern[str], calls: Iterable[Call]) -> bool:
    return any(sign.search(f"{call.file}:{call.function}") for call in calls)


def _other_stacks() -> list[list[Call]]:
    frames = sys._current_frames()
    frames.pop(threading.get_ident(), None)  # a frame that held itself would keep all its callers' tensors alive
    return [_calls_from(frame) for frame in frames.values()]


def _calls_from(frame: FrameType | None) -> list[Call]:
    calls = []
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PROBE):
            calls.append(Call(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return calls
