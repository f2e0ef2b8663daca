"""A job pages through its collector's push or through Prometheus's rules, and never through both."""

import http.server
import json
import threading

import pytest

from support.prometheus import Prometheus
from support.rank import Rank
from support.waiting import wait_for


@pytest.fixture
def alertmanager():
    """Stands in for one: its URL, and every alert that is posted to it."""
    heard = []

    class Api(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            heard.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", heard
        server.shutdown()


def test_both_paths_give_the_same_labels_and_only_one_pages_for_a_job(hosts, alertmanager):
    url, heard = alertmanager
    nodes = {"pushed": hosts(gpus=0), "scraped": hosts(gpus=0)}
    collectors = {
        job: node.collector("--label", "team=red", env={"RANKMEM_ALERTMANAGER": url} if job == "pushed" else {})
        for job, node in nodes.items()
    }
    prometheus = Prometheus(nodes["scraped"], *(each.url for each in collectors.values()), alertmanagers=[url])
    for job, node in nodes.items():
        node.agent(collectors[job])
        rank = Rank(node, job_id=job, account="nlp")
        rank.oom(escaped=True)
        rank.exit(1)

    prometheus.shows('count(count_over_time(job_id_alert:rankmem_alert:loudest{alert="OutOfMemory"}[1m]) > 2) == 2')
    assert [alert["labels"]["job_id"] for alert in prometheus.firing()] == ["scraped"]
    assert prometheus.query('count_over_time(ALERTS{job_id="pushed"}[1h])') == []

    wait_for(lambda: {alert["labels"]["job_id"] for alert in heard} == set(nodes), lambda: f"both jobs in {heard}")
    assert {alert["annotations"]["runbook"] for alert in heard} == {"docs/alerts.md#outofmemory"}
    pushed, from_rule = (next(each["labels"] for each in heard if each["labels"]["job_id"] == job) for job in nodes)
    assert pushed | {"job_id": "scraped"} == from_rule
    assert {
        "alertname": "OutOfMemory",
        "severity": "critical",
        "account": "nlp",
        "team": "red",
    }.items() <= pushed.items()
