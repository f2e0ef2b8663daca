"""The metrics of a fleet that is in this process."""

from prometheus_client.parser import text_string_to_metric_families

from rankmem_collector.exposition.scrape import Scraper
from rankmem_collector.exposition.text import families


def scrape_text(fleet, worst_ranks=None):
    return b"".join(families(Scraper(fleet, worst_ranks).blocks())).decode()


def scraped_samples(fleet, worst_ranks=None):
    return [
        each for family in text_string_to_metric_families(scrape_text(fleet, worst_ranks)) for each in family.samples
    ]
