"""The child process that reads NVML, because a sick driver can block a call for ever.

For each byte on its standard input it writes one length-prefixed `Cards` message; `!` asks that nothing
cached be used. It exits when NVML cannot start or the driver has been replaced, since only a new process loads the new
library.
"""

import sys
from collections.abc import Iterator

from rankmem_proto.v1 import machine_pb2
from rankmem_proto.v1.machine_pb2 import Cards

# pynvml 11.4 and nvidia-ml-py3 install a module of the same name, which lacks these.
_NEEDED = ("nvmlMemory_v2", "nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetMigMode")


def main() -> None:
    for gpus in _answers(iter(lambda: sys.stdin.buffer.read(1), b"")):
        data = gpus.SerializeToString()
        sys.stdout.buffer.write(len(data).to_bytes(4, "big") + data)
        sys.stdout.buffer.flush()
        if gpus.state != machine_pb2.NVML_STATE_OK:
            return


def _answers(requests: Iterator[bytes]) -> Iterator[Cards]:
    if fault := _fault_of_binding():
        yield from (Cards(state=machine_pb2.NVML_STATE_FAILED, error=f"wrong pynvml module: {fault}") for _ in requests)
        return
    import pynvml

    from rankmem_agent.gpu.nvml import Nvml

    nvml = None
    for request in requests:
        try:
            nvml = nvml or Nvml()
            yield nvml.read(afresh=request == b"!")
        except pynvml.NVMLError as error:
            absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
            state = machine_pb2.NVML_STATE_ABSENT if absent else machine_pb2.NVML_STATE_FAILED
            yield Cards(state=state, error=str(error))


def _fault_of_binding() -> str | None:
    try:
        import pynvml
    except Exception as error:  # one written for Python 2 is a SyntaxError
        return f"importing it raises {type(error).__name__}: {error}"
    missing = [name for name in _NEEDED if not hasattr(pynvml, name)]
    return f"{pynvml.__file__} is not a current nvidia-ml-py's, and lacks {missing[0]}" if missing else None


if __name__ == "__main__":
    main()
