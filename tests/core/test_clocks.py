import pytest

from rankmem_core.clocks import Instant, JobClock


def test_nodes_that_join_late_and_catch_up_do_not_hurry_a_job_s_clock():
    clock = JobClock()
    clock.advance(Instant("first", 500), 0)
    for number in range(100):
        for second in range(5):  # all five had waited, and are read together
            seconds = clock.advance(Instant(f"node-{number}", 1000 * number + second), 10)
    assert seconds == pytest.approx(10)


def test_it_goes_on_when_the_first_node_is_gone():
    clock = JobClock()
    clock.advance(Instant("first", 500), 0)
    assert [clock.advance(Instant("other", 7 + second), second) for second in (1, 2, 60)] == [1, 2, 60]


def test_a_recording_played_at_full_speed_keeps_its_own_time():
    clock = JobClock()
    assert [clock.advance(Instant("only", 500 + second), 0) for second in (0, 1, 60)] == [0, 1, 60]
