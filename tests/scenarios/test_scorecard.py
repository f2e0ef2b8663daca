"""The alerts and post-mortems of every recorded scenario."""

import functools

import pytest

from rankmem_collector.state.fleet import LONGEST_LULL_SECONDS
from scenarios import distortions, scorecard
from scenarios.catalogue import SCENARIOS
from scenarios.replay import observations_of

pytestmark = pytest.mark.xdist_group("scorecard")
score_of = functools.cache(scorecard.score)
SCORED = [name for name, scenario in SCENARIOS.items() if scorecard.kind_of(scenario) in ("healthy", "foreseeable")]


def named(kind):
    return [name for name, scenario in SCENARIOS.items() if scorecard.kind_of(scenario) == kind]


def verdict(score):
    """Nothing for a quiet job; otherwise the first loud alert, and whether it came before the OOM."""
    return [
        (alert["name"], alert["cause"], alert["fired_at"] < score.oom["at"] if score.oom else None)
        for alert in score.loud[:1]
    ]


def test_there_are_enough_scenarios():
    assert len(SCENARIOS) >= 40
    assert len(named("healthy")) >= 15


@pytest.mark.parametrize("name", named("healthy"))
def test_a_healthy_job_gets_no_warning(name):
    assert score_of(name).loud == []


@pytest.mark.parametrize("name", named("foreseeable"))
def test_a_foreseeable_oom_is_warned_of_on_the_right_rank_with_the_right_cause(name):
    assert score_of(name).lead_seconds > 0


def test_nearly_all_warnings_come_ten_seconds_ahead():
    late = [name for name in named("foreseeable") if not score_of(name).warned_in_time]
    assert len(late) <= 0.05 * len(named("foreseeable")), late


def test_nearly_all_etas_of_steady_leaks_hold_from_half_way_on():
    errors = {name: score_of(name).eta_error for name in SCENARIOS if score_of(name).eta_error is not None}
    wrong = {name: error for name, error in errors.items() if abs(error) > scorecard.ETA_TOLERANCE}
    assert len(wrong) <= 0.05 * len(errors), wrong


def test_nearly_all_post_mortems_have_the_right_rank_and_cause():
    failing = named("foreseeable") + named("sudden")
    wrong = [name for name in failing if not score_of(name).blamed_right]
    assert len(wrong) <= 0.05 * len(failing), wrong


@pytest.mark.parametrize("name", [name for name, scenario in SCENARIOS.items() if scenario["alerts"]])
def test_the_other_alerts_fire(name):
    assert score_of(name).missing == []


@pytest.mark.parametrize("name", SCORED)
def test_passing_over_quiet_reports_as_a_large_fleet_does_costs_no_verdict(name):
    hurried = scorecard.score(name, lull_seconds=LONGEST_LULL_SECONDS)
    assert verdict(hurried) == verdict(score_of(name))
    assert (hurried.warned_in_time, hurried.blamed_right) == (
        score_of(name).warned_in_time,
        score_of(name).blamed_right,
    )


def test_the_scorecard_in_the_docs_is_current():
    table = scorecard.markdown([score_of(name) for name in SCENARIOS])
    assert scorecard.PAGE.read_text().endswith(table), "run `make scorecard`"


@pytest.mark.parametrize("name", SCORED)
@pytest.mark.parametrize(
    "distort",
    [
        pytest.param(lambda observations: distortions.stretched(observations, 1000), id="stretched"),
        pytest.param(lambda observations: distortions.scaled(observations, 0.3), id="smaller-card"),
        pytest.param(lambda observations: distortions.scaled(observations, 3.5), id="larger-card"),
        *(
            pytest.param(functools.partial(distortions.thinned, share=0.1, seed=seed), id=f"a-tenth-lost-{seed}")
            for seed in range(3)
        ),
    ],
)
def test_the_verdict_holds(name, distort):
    distorted = scorecard.score(name, distort(observations_of(name)))
    assert verdict(distorted) == verdict(score_of(name))
    assert (distorted.lead_seconds is None) == (score_of(name).lead_seconds is None)  # the rank, too
