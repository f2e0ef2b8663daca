"""Puts a host's simulated GPUs under the conditions that tests/gpusim/README.md lists."""

from pathlib import Path

from support.host import PYTHON

_HOLD = """
import ctypes, signal, sys
cuda = ctypes.CDLL(None)
cuda.cudaSetDevice(int(sys.argv[1]))
cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(int(sys.argv[2]) << 20))
print("holding", flush=True)
signal.pause()
"""


def set_conditions(host, *words):
    draft = host.folder / "conditions.draft"
    draft.write_text(" ".join(words))
    draft.replace(Path(f"{host.folder / 'ledger'}.conditions"))


def holder(host, gpu, mib, name=PYTHON, **how):
    """A process with no probe that holds memory on a GPU."""
    process = host.start(name, "-S", "-c", _HOLD, str(gpu), str(mib), executable=PYTHON, **how)
    process.says("holding")
    return process
