"""The collector's figures about itself."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector


class Health:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.streams = Gauge("rankmem_collector_streams", "Agents that are connected.", registry=registry)
        self.reports = Counter("rankmem_collector_reports", "Reports taken in.", registry=registry)
        self.refused = Counter("rankmem_collector_refused_reports", "Reports that were malformed.", registry=registry)
