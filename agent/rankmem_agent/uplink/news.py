"""Tells whether a node's figures have moved so far since its last report that the collector should hear at once."""

from collections.abc import Iterator

from rankmem_proto.v1.collector_pb2 import NodeReport, RankCard

NEWS_SHARE = 0.04  # of a rank's room: a leak is still reported over a dozen times before half of the room is gone
LEAST_NEWS_BYTES = 16 << 20

_Key = tuple[str, str, str]  # a figure's name, its process and its GPU


class News:
    def __init__(self) -> None:
        self._bounds: dict[_Key, tuple[int, int]] = {}  # within which each figure is no news

    def is_in(self, report: NodeReport) -> bool:
        for key, value, _ in _figures(report):
            bounds = self._bounds.get(key)
            if bounds is None or (value is not None and not bounds[0] <= value <= bounds[1]):
                return True
        return False

    def reported(self, report: NodeReport) -> None:
        before, self._bounds = self._bounds, {}
        for key, value, room_bytes in _figures(report):
            leeway, bounds = max(LEAST_NEWS_BYTES, int(NEWS_SHARE * room_bytes)), before.get(key, (0, 0))
            if value is None:
                self._bounds[key] = bounds
            elif key[0] == "floor":
                # A leak shows first as a record, however small. A floor that only jitters soon stops setting them.
                record = min(max(value, bounds[1] - LEAST_NEWS_BYTES), value + leeway)
                self._bounds[key] = value - leeway, record + LEAST_NEWS_BYTES
            else:
                self._bounds[key] = value - leeway, value + leeway


def _figures(report: NodeReport) -> Iterator[tuple[_Key, int | None, int]]:
    """Each with the room that its moves are measured against. None: this report has no reading of it."""
    yield ("ram", "", ""), report.host.available_bytes, report.host.available_bytes
    for rank in report.ranks:
        process, ram_bytes = rank.identity.process_id, rank.cgroup.available_bytes
        yield ("ram", process, ""), ram_bytes, ram_bytes
        for gpu in rank.cards:
            allocator, uuid, room_bytes = gpu.allocator, gpu.gpu_uuid, _room_bytes(gpu)
            floor = "step_end" if rank.steps else "low"  # a long step ends in few samples
            is_read = rank.HasField("steps") and allocator.HasField(floor)
            yield ("floor", process, uuid), getattr(allocator, floor).allocated_bytes if is_read else None, room_bytes
            yield ("peak", process, uuid), allocator.peak_allocated_bytes, room_bytes
            yield ("capacity", process, uuid), gpu.capacity_bytes, room_bytes


def _room_bytes(gpu: RankCard) -> int:
    allocator = gpu.allocator
    limit_bytes = min(filter(None, (allocator.cap_bytes, gpu.capacity_bytes, allocator.device_total_bytes)), default=0)
    return limit_bytes - allocator.peak_allocated_bytes
