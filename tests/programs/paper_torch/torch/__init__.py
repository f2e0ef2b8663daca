"""A torch whose allocator is arithmetic, so that the real probe can watch many jobs at no cost. It has one GPU."""

from types import SimpleNamespace

__version__ = "2.14.1"
TOTAL_BYTES = 40 << 30
_observers = []
_counters = dict.fromkeys(("current", "peak", "allocated", "freed", "ooms"), 0)


class OutOfMemoryError(RuntimeError):
    pass


def allocate(size_bytes, limit_bytes):
    if _counters["current"] + size_bytes > limit_bytes:
        _counters["ooms"] += 1
        for observer in _observers:
            observer(0, size_bytes, limit_bytes, TOTAL_BYTES - _counters["peak"])
        raise OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size_bytes >> 20}.00 MiB.")
    _counters["current"] += size_bytes
    _counters["allocated"] += size_bytes
    _counters["peak"] = max(_counters["peak"], _counters["current"])


def free(size_bytes):
    _counters["current"] -= size_bytes
    _counters["freed"] += size_bytes


def _statistics(device):
    reserved = {"current": _counters["peak"], "allocated": _counters["peak"], "freed": 0}
    return {
        "allocated_bytes": {"all": dict(_counters)},
        "reserved_bytes": {"all": reserved},
        "inactive_split_bytes": {"all": {"current": 0}},
        "allocation": {"all": {"allocated": None, "freed": None}},
        "num_alloc_retries": 0,
        "num_ooms": _counters["ooms"],
    }


cuda = SimpleNamespace(
    is_initialized=lambda: True,
    get_device_properties=lambda device: SimpleNamespace(total_memory=TOTAL_BYTES),
    is_current_stream_capturing=lambda: False,
    OutOfMemoryError=OutOfMemoryError,
)
compiler = SimpleNamespace(is_compiling=lambda: False)
_C = SimpleNamespace(
    _cuda_memoryStats=_statistics, _cuda_getDeviceCount=lambda: 1, _cuda_attach_out_of_memory_observer=_observers.append
)
