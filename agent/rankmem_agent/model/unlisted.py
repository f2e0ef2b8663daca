"""Accounts for the memory on a GPU that NVML's list of processes does not explain."""

from collections.abc import Mapping

from rankmem_proto.v1.machine_pb2 import Card

SLIGHT_BYTES = 64 << 20  # a list never adds up exactly
SLIGHT_WITH_DRIVER_BYTES = 1 << 30  # where the driver's share counts as used
BASELINE_BYTES = 1 << 30  # less than this may be the context of a rank whose probe had not yet connected


class UnlistedMemory:
    def __init__(self) -> None:
        self._gap_bytes: dict[str, int] = {}  # by UUID
        self._last_bytes: dict[str, int] = {}
        self._baseline_bytes: dict[str, int] = {}  # in use before any rank came, and ever since

    def check_sum(self, gpu: Card, *, has_moving_rank: bool) -> None:
        """Marks a reading as changing if the gap between its list and its total is new: memory moved meanwhile."""
        gap_bytes = gpu.used_bytes - sum(holder.used_bytes for holder in gpu.holders)
        last_bytes, self._gap_bytes[gpu.uuid] = self._gap_bytes.get(gpu.uuid, 0), gap_bytes
        if has_moving_rank and any(holder.used_bytes for holder in gpu.holders):
            gpu.changing |= abs(gap_bytes - last_bytes) > SLIGHT_BYTES

    def account(self, gpu: Card, reserved: Mapping[int, int], *, has_ranks: bool, hides: bool, proven: bool) -> None:
        """`reserved` is by the PID of each rank that has allocated on the GPU.

        NVML `hides` processes outside the agent's container, and it is `proven` that it lists those inside.
        """
        slight_bytes = SLIGHT_BYTES if gpu.HasField("driver_bytes") else SLIGHT_WITH_DRIVER_BYTES
        _forget_false_zeros(gpu, reserved, slight_bytes)
        rest_bytes = max(0, gpu.used_bytes - sum(holder.used_bytes for holder in gpu.holders))
        if rest_bytes > slight_bytes:
            _add_ranks(gpu, reserved, rest_bytes)
        rest_bytes = max(0, rest_bytes - sum(holder.reserved_bytes for holder in gpu.holders))
        is_whole = not gpu.holders_incomplete and all(holder.HasField("used_bytes") for holder in gpu.holders)

        last_bytes, self._last_bytes[gpu.uuid] = self._last_bytes.get(gpu.uuid, 0), rest_bytes
        baseline_bytes = min(rest_bytes, self._baseline_bytes.get(gpu.uuid, 0)) if has_ranks else rest_bytes
        self._baseline_bytes[gpu.uuid] = baseline_bytes
        if gpu.changing and not gpu.numa_node:  # the list and the total are of two moments
            rest_bytes = min(rest_bytes, last_bytes)

        if rest_bytes <= slight_bytes:
            return
        if gpu.numa_node or (is_whole and not hides):
            gpu.unowned_bytes = rest_bytes
        elif is_whole and proven:
            gpu.holders.add(foreign_pid=True, used_bytes=rest_bytes)
        elif hides and baseline_bytes > BASELINE_BYTES:  # what came later may be the ranks' own libraries
            gpu.holders.add(foreign_pid=True, used_bytes=baseline_bytes)


def _forget_false_zeros(gpu: Card, reserved: Mapping[int, int], slight_bytes: int) -> None:
    """A rank can be listed on a peer's GPU with nothing. But in a container some drivers give 0 whatever is held."""
    zeros = [holder for holder in gpu.holders if holder.HasField("used_bytes") and not holder.used_bytes]
    all_zero = len(zeros) == len(gpu.holders) and gpu.used_bytes > slight_bytes and not gpu.numa_node
    if all_zero or any(reserved.get(holder.pid) and not holder.foreign_pid for holder in zeros):
        for holder in zeros:
            holder.ClearField("used_bytes")


def _add_ranks(gpu: Card, reserved: Mapping[int, int], rest_bytes: int) -> None:
    """Where NVML gives no size for a rank, or leaves it out, its allocator tells the least that it holds."""
    listed = {holder.pid: holder for holder in gpu.holders if not holder.foreign_pid}
    for pid, reserved_bytes in reserved.items():
        if pid not in listed:
            listed[pid], gpu.holders_incomplete = gpu.holders.add(pid=pid), True
        if not listed[pid].HasField("used_bytes"):
            listed[pid].reserved_bytes = min(reserved_bytes, rest_bytes)
