"""What the agent makes of an OOM that the probe left open."""

import pytest

from rankmem_agent.model.outcomes import Outcomes
from rankmem_proto.v1.collector_pb2 import Outcome
from rankmem_proto.v1.rank_pb2 import RECOVERY_HANDLED, RECOVERY_WENT_ON, Oom


def after(**fields):
    outcomes = Outcomes()
    outcomes.raised(Oom(id="a", **fields))
    return outcomes


def said(outcomes, free_bytes=None):
    def describe(event):
        if free_bytes is not None:
            event.card.free_bytes = free_bytes

    return [Outcome.Name(event.outcome).removeprefix("OUTCOME_").lower() for event in outcomes.take_changed(describe)]


@pytest.mark.parametrize(
    ("status", "said_goodbye", "in_hand", "handled"),
    [
        (0, False, "caught", "caught"),
        (1, True, "fatal", "fatal"),
        (-15, False, "fatal", "caught"),
        (-6, False, "fatal", "fatal"),
        (None, True, "unknown", "unknown"),
        (None, False, "fatal", "unknown"),
    ],
)
def test_the_end_of_the_process_decides(status, said_goodbye, in_hand, handled):
    for outcomes, expected in ((after(), in_hand), (after(recovery=RECOVERY_HANDLED), handled)):
        outcomes.exited(status, said_goodbye=said_goodbye)
        assert said(outcomes) == [expected]


def test_a_rank_that_is_frozen_in_its_oom_has_died_of_it_until_it_goes_on():
    outcomes, handled = after(), after(recovery=RECOVERY_HANDLED)
    outcomes.was_silent(30)
    assert said(outcomes) == ["pending"]
    outcomes.was_silent(36)
    handled.was_silent(36)
    assert (said(outcomes), said(handled)) == (["fatal"], ["pending"])
    outcomes.raised(Oom(id="a", recovery=RECOVERY_WENT_ON))
    assert said(outcomes) == ["caught"]


@pytest.mark.parametrize(("free_bytes", "expected"), [(50 << 20, ["fatal"]), (20 << 30, []), (None, [])])
def test_an_error_with_other_causes_is_an_oom_only_on_a_full_gpu(free_bytes, expected):
    assert said(after(escaped=True, only_if_full=True), free_bytes) == expected
