"""Caught or fatal, from what a process does in each second after its OOM."""

import pytest

from rankmem._recovery import FATAL, HANDLED, PENDING, WENT_ON, Progress, Recovery

GIB = 1 << 30


class Process:
    def __init__(self, *, has_peers=False):
        self.now = Progress(0.0, 0.0, 7, 0, GIB, 1000)
        self.recovery, self._has_peers = Recovery(self.now), has_peers

    def spends(self, seconds, *, in_handler=False, is_debugged=False, is_awaited=False, **each_second):
        for _ in range(seconds):
            gains = {"seconds": 1, **each_second}
            self.now = self.now._replace(**{name: getattr(self.now, name) + gain for name, gain in gains.items()})
            flags = {"in_handler": in_handler, "is_debugged": is_debugged, "is_awaited": is_awaited}
            self.recovery.looked(self.now, has_peers=self._has_peers, **flags)
        return self.recovery.state

    def exits(self, status, *, of_another_error=False):
        self.recovery.exited(self.now, status, of_another_error=of_another_error)
        return self.recovery.state


@pytest.mark.parametrize("work", [{"steps": 1}, {"replays": 1}, {"allocated_bytes": GIB}, {"allocations": 100}])
def test_any_work_after_the_handler_means_caught_however_it_ends(work):
    process = Process()
    assert process.spends(1, **work) == WENT_ON
    assert process.spends(100, is_awaited=True) == WENT_ON
    process.recovery.led_to_error()
    assert process.exits(1) == WENT_ON


def test_telling_the_other_ranks_is_no_work():
    process = Process()
    assert process.spends(2, allocated_bytes=512, allocations=1) == HANDLED
    assert process.exits(1) == FATAL


@pytest.mark.parametrize(
    ("has_peers", "doing", "state"),
    [
        (False, {"in_handler": True}, FATAL),
        (True, {"in_handler": True, "cpu_seconds": 1}, FATAL),  # a collective spins
        (True, {"is_awaited": True}, FATAL),
        (False, {"in_handler": True, "cpu_seconds": 1}, PENDING),  # it has fallen back on the CPU
        (False, {"in_handler": True, "is_debugged": True}, PENDING),
        (False, {"in_handler": True, "allocated_bytes": GIB}, WENT_ON),
        (True, {}, HANDLED),  # a server with no requests
    ],
)
def test_who_is_stuck_after_half_a_minute(has_peers, doing, state):
    process = Process(has_peers=has_peers)
    assert process.spends(29, **doing) != FATAL
    assert process.spends(2, **doing) == state


@pytest.mark.parametrize("saving_seconds", [1, 20])
def test_a_rank_that_saves_in_its_handler_and_then_hangs_is_stuck(saving_seconds):
    process = Process(has_peers=True)
    process.spends(6, in_handler=True)
    process.spends(saving_seconds, in_handler=True, allocated_bytes=GIB)
    assert process.spends(31, in_handler=True) == FATAL
    assert process.exits(1) == FATAL


def test_a_stuck_rank_that_goes_on_has_caught_it_after_all():
    process = Process()
    assert process.spends(40, in_handler=True) == FATAL
    assert process.spends(1, allocated_bytes=GIB) == WENT_ON


@pytest.mark.parametrize(
    ("steps", "status", "state"), [(0, 1, FATAL), (0, 0, WENT_ON), (0, 143, WENT_ON), (1, 1, WENT_ON)]
)
def test_a_handler_that_works_for_long_and_then_exits(steps, status, state):
    process = Process()
    process.spends(20, in_handler=True, allocated_bytes=GIB, steps=steps)
    process.recovery.gave_up(process.now, status)
    assert process.exits(status) == state


@pytest.mark.parametrize(
    ("seconds", "status", "of_another_error", "state"),
    [
        (2, 1, True, FATAL),
        (10, 1, True, WENT_ON),
        (10, 1, False, FATAL),
        (10, 143, False, WENT_ON),
        (10, None, False, HANDLED),
        (400, 1, False, WENT_ON),
    ],
)
def test_a_process_that_left_its_handler_and_did_nothing_more(seconds, status, of_another_error, state):
    process = Process()
    process.spends(seconds)
    assert process.exits(status, of_another_error=of_another_error) == state
