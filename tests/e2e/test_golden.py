"""What users see of a few recordings, whole: the report, a scrape and the summary.

After a change that is meant to show, rewrite the files with `pytest tests/e2e/test_golden.py --update-golden`.
"""

import json
from pathlib import Path

import pytest

from rankmem_agent.model.node import NodeModel
from rankmem_cli.views.summary import print_summaries
from rankmem_collector.metrics.scrape import blocks
from rankmem_collector.metrics.text import families
from rankmem_collector.state.fleet import Fleet
from rankmem_core.alerts.thresholds import Thresholds
from scenarios.replay import observations_of, replay
from support.reports import from_json

GOLDEN = Path(__file__).with_name("golden")
# Between them: a healthy job, stages, and an OOM of each cause that a recording has.
NAMES = (
    "first_step",
    "fraction_cap",
    "fragment",
    "growth_curriculum",
    "healthy_several_cards",
    "host_leak",
    "leak",
    "neighbour",
    "non_torch",
    "oversized_request",
    "pipeline",
    "stray_context",
)
SCRAPED = ("leak", "neighbour", "pipeline")
SCRAPED_AT_SHARE = 0.8  # of the recording, while its ranks live


@pytest.fixture
def check(request):
    def compare(name, text):
        if request.config.getoption("--update-golden"):
            (GOLDEN / name).write_text(text)
        assert text == (GOLDEN / name).read_text()

    return compare


@pytest.mark.parametrize("name", NAMES)
def test_the_report_and_the_summary(name, check, capsys):
    job = replay(observations_of(name), name).job
    check(f"{name}.json", json.dumps(job, indent=1, sort_keys=True) + "\n")
    print_summaries([from_json(job)], stderr=False)
    check(f"{name}.txt", capsys.readouterr().out)


@pytest.mark.parametrize("name", SCRAPED)
def test_a_scrape(name, check):
    model, fleet, observations = NodeModel("node-1"), Fleet(Thresholds(), clock=lambda: 0.0), observations_of(name)
    for observation in observations[: round(SCRAPED_AT_SHARE * len(observations))]:
        fleet.ingest(model.report(observation))
    lines = b"".join(families(blocks(fleet))).decode().splitlines(keepends=True)
    check(f"{name}.prom", "".join(sorted(line for line in lines if not line.startswith("# HELP"))))
