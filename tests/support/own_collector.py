"""The collector inside `rankmem run`, at the address that it prints."""

from prometheus_client.parser import text_string_to_metric_families

from support.host import fetch

METRICS = r"metrics are at (\S+)\n"


def series_at(metrics_url, name, **labels):
    samples = (each for family in text_string_to_metric_families(fetch(metrics_url)) for each in family.samples)
    return [each for each in samples if each.name == name and labels.items() <= each.labels.items()]
