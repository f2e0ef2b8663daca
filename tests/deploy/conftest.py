import pytest

from deploy.scraped_demo import scrape_a_round
from support.host import Host


@pytest.fixture(scope="session")
def scraped():
    host = Host("demo", real_gpu=False, gpus=0)
    try:
        yield scrape_a_round(host)
    finally:
        host.close()
