import pytest

from pages.stage import Stage


@pytest.fixture
def stage():
    with Stage() as made:
        yield made
