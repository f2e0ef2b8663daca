"""The fleet's metrics as prometheus-client's families."""

from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families

from rankmem_collector.exposition.scrape import Scraper
from rankmem_collector.exposition.text import families
from rankmem_collector.state.fleet import Fleet


def fleet_metrics(fleet: Fleet) -> list[Metric]:
    return list(text_string_to_metric_families(b"".join(families(Scraper(fleet).blocks())).decode()))
