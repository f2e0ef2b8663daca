"""Decides which process of a job is which rank."""

import itertools
import math

from rankmem_collector.state.process import Process


class Roster:
    def __init__(self) -> None:
        self.live: dict[str, Process] = {}
        self.world_size: int | None = None
        self.first_live: Process | None = None
        self._ended: dict[int, Process] = {}  # for each rank, the latest of its processes to end,
        self._tightest_ended: dict[int, Process] = {}  # and the one that came nearest to running out
        self._stale = False

    def changed(self) -> None:
        self._stale = True

    def remove(self, process_id: str) -> Process:
        self._stale = True
        return self.live.pop(process_id)

    def end(self, process_id: str) -> None:
        self.settle()
        process = self.remove(process_id)
        process.track.ended = True
        if process.number is not None:
            self._ended[process.number] = process
            earlier = self._tightest_ended.get(process.number, process)
            self._tightest_ended[process.number] = min(process, earlier, key=_least_headroom)

    def latest(self) -> list[Process]:
        """A process for each rank, in order: the live one, or else the last."""
        return self._with_live(self._ended)

    def notable(self) -> list[Process]:
        """A process for each rank, in order: the live one, or else the tightest."""
        return self._with_live(self._tightest_ended)

    def settle(self) -> None:
        if not self._stale:
            return
        self._stale = False
        self.world_size = max((each.identity.world_size for each in self.live.values()), default=0) or self.world_size
        taken: dict[int, Process] = {}
        unplaced = []
        # A rank's helper inherits its number, so those at work choose first.
        for process in sorted(self.live.values(), key=lambda each: each.is_idle):
            if process.claimed_rank is None or process.claimed_rank in taken:
                unplaced.append(process)
            else:
                taken[process.claimed_rank] = process
                _assign(process, process.claimed_rank, has_peers=True)
        others_work = bool(taken or self._ended) or not all(process.is_idle for process in unplaced)
        first_spare = max(self.world_size or 0, max(taken) + 1) if taken else 0
        for process in unplaced:
            if process.is_idle and others_work:  # such as mp.spawn's parent, which only asked for a card's name
                process.number = None
                continue
            wishes = (process.number, _card_index(process))
            numbers = itertools.chain((wish for wish in wishes if wish is not None), itertools.count(first_spare))
            number = next(number for number in numbers if number >= first_spare and number not in taken)
            taken[number] = process
            _assign(process, number, has_peers=process.track.unprobed)
        self.first_live = taken[min(taken)] if taken else None

    def _with_live(self, ended: dict[int, Process]) -> list[Process]:
        self.settle()
        live = {process.number: process for process in self.live.values() if process.number is not None}
        return [process for _, process in sorted((ended | live).items())]


def _assign(process: Process, number: int, *, has_peers: bool) -> None:
    process.number = process.track.rank = number
    process.track.numbered = has_peers


def _card_index(process: Process) -> int | None:
    """With no launcher to ask, a process known from NVML alone is best numbered as nvidia-smi shows it."""
    card = process.track.tightest
    return card.gpu_index if card is not None and process.track.unprobed else None


def _least_headroom(process: Process) -> float:
    card = process.track.tightest
    return math.inf if card is None or card.least_headroom_bytes is None else card.least_headroom_bytes
