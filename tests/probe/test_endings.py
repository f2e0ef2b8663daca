"""How each way of ending is judged, on each Python, where the kernel tells the agent nothing."""

import secrets

import pytest

from support.host import PROGRAMS, PYTHON, TESTS, Host
from support.programs import other_pythons
from support.reports import has_ended, job_when, outcomes

pytestmark = pytest.mark.xdist_group("probe-endings")


@pytest.fixture(scope="module")
def node():
    with Host("node", real_gpu=False, gpus=0) as host:
        collector = host.collector()
        agent = host.start(PYTHON, PROGRAMS / "old_kernel_agent.py", "agent", "--collector", collector.target)
        agent.says("listening for ranks")
        yield host, collector


@pytest.mark.parametrize("python", [PYTHON, *other_pythons()], ids=lambda path: path.rpartition("/")[2])
@pytest.mark.parametrize(
    ("ending", "status", "expected"),
    [
        ("returns", 0, ["caught"]),
        ("uncaught", 1, ["fatal"]),
        ("exit 0 in handler", 0, ["caught"]),
        ("exit 1 in handler", 1, ["fatal"]),
        ("builtin exit 2 in handler", 2, ["fatal"]),
        ("os._exit 0 in handler", 0, ["caught"]),
        ("os._exit 1 in handler", 1, ["fatal"]),
        ("SystemExit in handler", None, ["fatal"]),
        ("SystemExit after handler", None, ["unknown"]),
        ("SystemExit with no OOM", None, []),
        ("exit that is caught", 0, ["caught"]),
        ("stopped after handler", None, ["unknown"]),
        ("library, printed, exit 1", 1, ["fatal"]),
        ("library, logged, exit 1 later", 1, ["fatal"]),
        ("library, logged, returns", 0, ["caught"]),
        ("uncaught, after a console", 1, ["fatal"]),
        ("in a pool's worker", 0, ["unknown"]),
        ("forked child", 1, ["fatal"]),
        ("forked child, library", 1, ["fatal"]),
        ("spawned child, library", 1, ["fatal"]),
    ],
)
def test_the_outcome_and_the_status(node, python, ending, status, expected):
    (host, collector), job_id = node, secrets.token_hex(4)
    env = {"RANKMEM_JOB_ID": job_id, "PYTHONPATH": str(TESTS.parent / "probe")}
    host.finish(python, "endings.py", ending, env=env, cwd=PROGRAMS / "paper_torch")
    job = job_when(collector, has_ended, job_id)
    assert (outcomes(job), [rank["exit_status"] for rank in job["ranks"]]) == (expected, [status])
    assert [alert["name"] for alert in job["alerts"]] == ["OutOfMemory"] * (expected == ["fatal"])
