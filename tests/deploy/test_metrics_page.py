"""docs/metrics.md against real scrapes and the collector's source."""

import re

from deploy.scraped_demo import ONE_ROUND
from rankmem_collector.metrics.catalogue import HELP
from support.host import TESTS
from support.prometheus import DEPLOY

PAGE = (TESTS.parent / "docs/metrics.md").read_text()
ROWS = dict(re.findall(r"^\| `(rankmem_\w+)` \|(.*)$", PAGE, re.MULTILINE))


@ONE_ROUND
def test_the_page_lists_exactly_the_metrics_of_a_scrape_with_their_labels(scraped):
    demo = scraped[1]
    everything = {"match[]": '{__name__=~"rankmem_.+"}', "start": demo.start, "end": demo.end}
    found = demo.prometheus.get("series", **everything)
    catalogued = {f"rankmem_{name}" for name in HELP}  # one that needs a rare state is missing from the demo's scrapes
    assert {labels["__name__"] for labels in found} | catalogued == set(ROWS)
    for labels in found:
        name = labels.pop("__name__")
        section = PAGE[: PAGE.index(f"| `{name}` |")].rpartition("\n## ")[2].partition("\n|")[0]
        assert set(labels) - {"job", "instance"} <= set(re.findall(r"`(\w+)`", section + ROWS[name])), name


def test_the_page_lists_exactly_the_recording_rules():
    rules = "".join(path.read_text() for path in (DEPLOY / "prometheus/rules").iterdir())
    assert set(re.findall(r"^\| `(\w+:[\w:]+)` \|", PAGE, re.MULTILINE)) == set(re.findall(r"- record: (\S+)", rules))
