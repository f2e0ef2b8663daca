import compileall
import contextlib
import os

import pytest
from hypothesis import HealthCheck, settings

from support.alertmanager import Webhook
from support.host import TESTS, Host

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="use this machine's cards instead of gpusim")
    parser.addoption("--update-golden", action="store_true", help="rewrite the files in tests/e2e/golden")


def pytest_sessionstart(session):
    """Where PYTHONDONTWRITEBYTECODE is set, each of the hundreds of commands that tests start would compile itself."""
    if not hasattr(session.config, "workerinput"):
        for folder in ("probe", "proto", "agent", "collector", "cli"):
            compileall.compile_dir(TESTS.parent / folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.config.getoption("--real-gpu"):
        report.outcome, report.longrepr = "failed", f"skipped, which CI does not allow: {report.longrepr[-1]}"
    return report


@pytest.fixture
def hosts(request):
    """Makes hosts: hosts(gpus=8, mib=40960), hosts(gpus=0) with no NVIDIA driver, hosts(python=…) for another torch."""
    made = []

    def make(**settings):
        made.append(Host(f"node-{len(made) + 1}", real_gpu=request.config.getoption("--real-gpu"), **settings))
        return made[-1]

    yield make
    for host in reversed(made):
        host.close()


@pytest.fixture
def host(hosts):
    """A host with eight 40 GiB cards."""
    return hosts()


@pytest.fixture
def bare_host(hosts):
    """A host with no NVIDIA driver."""
    return hosts(gpus=0)


@pytest.fixture(scope="session")
def oldest_torch_python():
    """A Python with the oldest supported torch and no rankmem. Its jobs need hosts(python=oldest_torch_python)."""
    python = TESTS.parent / ".venv-oldest-torch/bin/python"
    if not python.exists():
        pytest.skip("run `make .venv-oldest-torch/.installed`")
    return str(python)


@pytest.fixture
def webhook():
    with contextlib.ExitStack() as stack:
        yield Webhook(stack)
