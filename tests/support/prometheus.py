"""A real Prometheus on loopback, with the configuration and rules that rankmem ships."""

import json
import tempfile
import urllib.error
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

import yaml

from support.host import TESTS, fetch
from support.programs import require
from support.waiting import wait_for

DEPLOY = TESTS.parent / "deploy"
CONFIGURATION = DEPLOY / "prometheus/prometheus.yml"
# For what must keep to the second while other tests load the machine. Only root gets it; others get a line in the log.
PUNCTUAL = ("nice", "-n", "-10")


class Series(NamedTuple):
    labels: dict
    points: list  # (Unix seconds, value)

    @property
    def value(self):
        return self.points[-1][1]


class Prometheus:
    """Scrapes the collectors at `urls`, and ends with `host`. Only addresses and intervals are changed."""

    def __init__(self, host, *urls, alertmanagers=()):
        require("prometheus")
        settings = yaml.safe_load(CONFIGURATION.read_text())
        settings["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
        settings["rule_files"] = [str(CONFIGURATION.parent / pattern) for pattern in settings["rule_files"]]
        settings["scrape_configs"][0]["static_configs"] = _targets(urls)
        settings["alerting"]["alertmanagers"][0]["static_configs"] = _targets(alertmanagers)
        folder = Path(tempfile.mkdtemp(prefix="prometheus-", dir=host.folder))
        (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
        self.process = host.start(
            *PUNCTUAL,
            "prometheus",
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            "--web.listen-address=127.0.0.1:0",
        )
        self.url = "http://" + self.process.says(r'msg="Listening on" address=(\S+)')[1]
        self.process.says("Server is ready to receive web requests")

    def query(self, expression, at=None):
        found = self.get("query", query=expression, **({} if at is None else {"time": at}))["result"]
        return [Series(each["metric"], _points([each["value"]])) for each in found]

    def query_range(self, expression, start, end):
        found = self.get("query_range", query=expression, start=start, end=end, step=1)["result"]
        return [Series(each["metric"], _points(each["values"])) for each in found]

    def shows(self, expression):
        """Waits until the expression has a result, and returns that."""
        return wait_for(lambda: self.query(expression), f"{expression} in Prometheus", seconds=180)

    def firing(self):
        """The rules' alerts, each with its labels and annotations."""
        return [alert for alert in self.get("alerts")["alerts"] if alert["state"] == "firing"]

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]

    def get(self, path, **parameters):
        try:
            return json.loads(fetch(f"{self.url}/api/v1/{path}?{urlencode(parameters)}"))["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"Prometheus refused {parameters}: {error.read().decode()}") from None


def _targets(urls):
    return [{"targets": [urlsplit(url).netloc for url in urls]}]


def _points(pairs):
    return [(at, float(value)) for at, value in pairs]
