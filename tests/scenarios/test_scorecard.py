"""The alerts and post-mortems of every recorded scenario."""

import functools

import pytest

from scenarios import distortions, scorecard
from scenarios.catalogue import SCENARIOS
from scenarios.replay import observations_of
from support.folder import Folder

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
@pytest.mark.parametrize("phase", [0, 0.3, 0.6])
def test_the_scores_hold_at_the_slowest_pace(name, phase):
    paced, usual = scorecard.score(name, folder=Folder(phase=phase)), score_of(name)
    assert verdict(paced) == verdict(usual)
    assert (paced.warned_in_time, paced.blamed_right) == (usual.warned_in_time, usual.blamed_right)
    if usual.eta_error is not None:
        assert abs(paced.eta_error) <= max(scorecard.ETA_TOLERANCE, abs(usual.eta_error) + 0.01)


def test_the_scorecard_in_the_docs_is_current():
    for path, text in scorecard.pages([score_of(name) for name in SCENARIOS]).items():
        assert path.read_text() == text, "run `make scorecard`"


@pytest.mark.parametrize("name", SCORED)
@pytest.mark.parametrize(
    "distort",
    [
        pytest.param(lambda observations: distortions.stretched(observations, 1000), id="stretched"),
        pytest.param(lambda observations: distortions.scaled(observations, 0.3), id="smaller-GPU"),
        pytest.param(lambda observations: distortions.scaled(observations, 3.5), id="larger-GPU"),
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
