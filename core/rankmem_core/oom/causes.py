"""Why a process ran out of memory. `diagnosis.RULES` says when each cause applies."""

from enum import Enum


class Cause(str, Enum):
    """The values are public: they appear in reports, metric labels and alerts."""

    CAPACITY = "capacity"
    FRACTION_CAP = "fraction_cap"
    FRAGMENTATION = "fragmentation"
    GROWTH = "growth"
    HOST_OOM = "host_oom"
    LEAK = "leak"
    NON_TORCH = "non_torch"
    OTHER_PROCESS = "other_process"
    OVERSIZED_REQUEST = "oversized_request"
    STRAY_CONTEXT = "stray_context"
    UNKNOWN = "unknown"

    __str__ = str.__str__  # as in StrEnum, which Python 3.10 lacks
