"""The metrics of a fleet that is in this process."""

from rankmem_collector.metrics.scrape import blocks
from rankmem_collector.metrics.text import families
from support.host import samples_in


def scrape_text(fleet, worst_ranks=None):
    return b"".join(families(blocks(fleet, worst_ranks))).decode()


def scraped_samples(fleet, worst_ranks=None):
    return samples_in(scrape_text(fleet, worst_ranks))
