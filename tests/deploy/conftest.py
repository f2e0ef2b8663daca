import pytest

from deploy.scraped_demo import scrape_a_round
from support.host import Host


@pytest.fixture(scope="session")
def scraped():
    with Host("demo", real_gpu=False, gpus=0) as host:
        yield scrape_a_round(host)
