import compileall
import contextlib
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from rankmem_cli.main import main
from support.alertmanager import Webhook
from support.command import Said
from support.host import PACKAGE_FOLDERS, TESTS, Host
from support.stage import Stage

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="use this machine's GPUs instead of gpusim")
    parser.addoption("--update-golden", action="store_true", help="rewrite the files in tests/e2e/golden")


def pytest_sessionstart(session):
    """Where PYTHONDONTWRITEBYTECODE is set, each of the hundreds of commands that tests start would compile itself."""
    if not hasattr(session.config, "workerinput"):
        for folder in PACKAGE_FOLDERS:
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
    """A host with eight 40 GiB GPUs."""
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


@pytest.fixture
def data_dir(bare_host):
    return bare_host.folder / "data"


@pytest.fixture
def rankmem(bare_host, monkeypatch, capsys):
    """The command as a user of `bare_host` has it, run in this process to save its imports."""
    monkeypatch.setattr(os, "environ", dict(bare_host.env))
    monkeypatch.chdir(bare_host.folder)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rankmem", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Said(exit.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def stage():
    with Stage() as made:
        yield made
