"""The dashboards' structure. No Grafana is at hand to draw them."""

import itertools
import json
import re
import subprocess
import sys

import pytest
import yaml

from deploy.boards import BOARDS, GRAFANA, panels
from support.prometheus import CONFIGURATION

each_board = pytest.mark.parametrize("name", BOARDS)


def test_the_json_is_what_the_generator_makes(tmp_path):
    pytest.importorskip("grafana_foundation_sdk", reason="the generator's SDK needs Python 3.11")
    subprocess.run([sys.executable, "-m", "grafana.generator", tmp_path], cwd=GRAFANA.parent, check=True)
    made = {path.stem: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    assert made == BOARDS, "run: python -m grafana.generator"


@each_board
def test_every_panel_has_units_and_says_how_to_read_it(name):
    for title, panel in panels(name).items():
        assert panel["fieldConfig"]["defaults"]["unit"], title
        assert re.fullmatch(r"\S+( \S+){3,}\.", panel["description"]), title
        if panel["type"] == "table":
            overrides = panel["fieldConfig"]["overrides"]
            with_units = [each for each in overrides if any(p["id"] == "unit" for p in each["properties"])]
            assert len(with_units) == len(panel["targets"]), title


@each_board
def test_panels_have_their_own_ids_titles_and_places(name):
    everything = BOARDS[name]["panels"]
    assert len({panel["id"] for panel in everything}) == len(everything)
    assert len(panels(name)) == sum(panel["type"] != "row" for panel in everything)
    cells = [
        cell
        for place in (panel["gridPos"] for panel in everything)
        for cell in itertools.product(
            range(place["x"], place["x"] + place["w"]), range(place["y"], place["y"] + place["h"])
        )
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))  # no overlap and no gap


@each_board
def test_every_query_goes_to_the_data_source_that_the_viewer_picks(name):
    board = BOARDS[name]
    picker, *variables = board["templating"]["list"]
    assert (picker["name"], picker["type"], picker["query"]) == ("datasource", "datasource", "prometheus")
    targets = [target for panel in panels(name).values() for target in panel["targets"]]
    for asker in (*variables, *board["annotations"].get("list", []), *panels(name).values(), *targets):
        assert asker["datasource"] == {"type": "prometheus", "uid": "${datasource}"}
    assert "__inputs" not in board  # provisioning leaves those unfilled


def test_links_lead_to_a_variable_of_a_dashboard_with_the_value_encoded():
    variables = {(board["uid"], each["name"]) for board in BOARDS.values() for each in board["templating"]["list"]}
    urls = re.findall(r'"url": "([^"]*)"', json.dumps(BOARDS))
    ends = {re.match(r"/d/([\w-]+)\?var-(\w+)=\$\{__value.raw:percentencode\}&", url).groups() for url in urls}
    assert ends == variables - {(board["uid"], "datasource") for board in BOARDS.values()}
    for board in BOARDS.values():
        assert [link["tags"] for link in board["links"]] == [board["tags"]]


def test_the_provisioned_data_source_knows_the_scrape_interval():
    (source,) = yaml.safe_load((GRAFANA / "provisioning/datasources/rankmem.yml").read_text())["datasources"]
    assert source["jsonData"]["timeInterval"] == yaml.safe_load(CONFIGURATION.read_text())["global"]["scrape_interval"]


def test_the_docs_put_the_dashboards_where_provisioning_looks():
    (provider,) = yaml.safe_load((GRAFANA / "provisioning/dashboards/rankmem.yml").read_text())["providers"]
    assert provider["options"]["path"] in (GRAFANA.parent / "docs/dashboards.md").read_text()
