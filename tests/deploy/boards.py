"""The checked-in dashboards, and their queries sent to Prometheus as Grafana would send them."""

import json
import math
import re

from support.host import TESTS

GRAFANA = TESTS.parent / "grafana"
BOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((GRAFANA / "dashboards").iterdir())}


def panels(name):
    return {panel["title"]: panel for panel in BOARDS[name]["panels"] if panel["type"] != "row"}


class View:
    """One dashboard, open on a time range with its variables picked."""

    def __init__(self, prometheus, name, start, end, **picked):
        self.panels = panels(name)
        self._prometheus, self._board, self._start, self._end = prometheus, BOARDS[name], start, end
        self._values = {"$__range": f"{math.ceil(end - start)}s", "$__rate_interval": "10s"}
        self._values |= {f"${{{variable}:raw}}": value for variable, value in picked.items()}

    def ask(self, target):
        query = re.sub(r"\$\{.*?\}|\$\w+", lambda found: self._values[found[0]], target["expr"])
        if target.get("instant"):
            return self._prometheus.query(query, at=self._end)
        return self._prometheus.query_range(query, self._start, self._end)

    def annotations(self):
        return [series for each in self._board["annotations"].get("list", []) for series in self.ask(each)]

    def choices(self):
        """What its one picker offers."""
        metric, label = re.fullmatch(
            r"label_values\((\w+), (\w+)\)", self._board["templating"]["list"][1]["query"]
        ).groups()
        return self._prometheus.get(f"label/{label}/values", **{"match[]": metric}, start=self._start, end=self._end)

    def figure(self, title):
        ((series,),) = map(self.ask, self.panels[title]["targets"])
        return series.value

    def lines(self, title):
        """Each line's values by time, under its legend."""
        found = [
            (re.sub(r"\{\{(\w+)\}\}", lambda label, of=series: of.labels[label[1]], target["legendFormat"]), series)
            for target in self.panels[title]["targets"]
            for series in self.ask(target)
        ]
        lines = {legend: dict(series.points) for legend, series in found}
        assert len(lines) == len(found), f"{title} has lines with one legend"
        return lines

    def rows(self, title):
        """A table's or a bar chart's rows, under their headings. Each must have its own labels."""
        panel = self.panels[title]
        names = next(each for each in panel["transformations"] if each["id"] == "organize")["options"]["renameByName"]
        answers = {target["refId"]: self.ask(target) for target in panel["targets"]}
        columns = [{label for series in found for label in series.labels} for found in answers.values() if found]
        shared = sorted(set(names).intersection(*columns))
        rows = {}
        for letter, found in answers.items():
            value = names[f"Value #{letter}" if len(answers) > 1 else "Value"]
            for series in found:
                row = rows.setdefault(tuple(series.labels.get(label) for label in shared), {})
                assert value not in row, f"{title} has a row twice: {row}"
                row |= {names[label]: text for label, text in series.labels.items() if label in names}
                row[value] = series.value
        return list(rows.values())
