"""Real processes on gpusim whose figures are easy to get wrong: in containers, asleep, short-lived and forked."""

import subprocess
from types import SimpleNamespace

import psutil
import pytest

from support.cards import holder, set_conditions
from support.host import PROGRAMS, PYTHON, RANKMEM
from support.programs import require, require_root
from support.rank import MIB
from support.reports import job_when
from support.waiting import wait_for

GPU, DRIVER, CONTEXT = 40960, 620, 416
ROOM = GPU - DRIVER - CONTEXT
ALLOCATE = """
import rankmem, sys, torch
rankmem.attach()
kept = [torch.empty(int(mib) << 20, dtype=torch.uint8, device="cuda") for mib in sys.stdin]
"""


def in_mib(rank, *names):
    return tuple(rank[f"{name}_bytes"] and rank[f"{name}_bytes"] / MIB for name in names)


def container(host, collector, pid_offset):
    """Starts an agent in a PID namespace, and returns a host whose processes start there too."""
    require("unshare", "nsenter")
    require_root("make namespaces")
    own_pids = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
    agent = host.start(
        *own_pids, RANKMEM, "agent", "--collector", collector.target, env={"GPUSIM_PID_OFFSET": str(pid_offset)}
    )
    agent.says("reporting 8 GPUs")
    enter = "nsenter", f"--target={psutil.Process(agent.pid).children()[0].pid}", "--pid", "--mount", "--wd=."
    return SimpleNamespace(start=lambda *command, executable=None, **how: host.start(*enter, *command, **how))


@pytest.mark.parametrize(
    ("pid_offset", "condition", "non_torch", "stranger"),
    [
        (1846000, "", CONTEXT, "host PID 18460"),
        (0, "unlisted", CONTEXT, "processes outside this container"),
        (0, "empty-lists", None, "processes outside this container"),
    ],
)
def test_in_a_container_a_stranger_is_blamed_and_the_jobs_own_rank_is_not(
    host, pid_offset, condition, non_torch, stranger
):
    set_conditions(host, condition)
    collector = host.collector()
    inside = container(host, collector, pid_offset)
    [outsider] = psutil.Process(holder(inside, 1, 20000).pid).children()
    with open(f"/proc/{outsider.pid}/status") as status:
        pid_inside = next(line.split()[-1] for line in status if line.startswith("NSpid"))
    set_conditions(host, f"unlisted={pid_inside}" if condition == "unlisted" else condition)
    held = (20000 + CONTEXT) * MIB
    wait_for(lambda: held in [each.value for each in collector.series("rankmem_gpu_used_bytes")], "the stranger")
    env = {"CUDA_VISIBLE_DEVICES": "1", "RANKMEM_JOB_ID": "job"}
    ranks = [
        inside.start(PYTHON, "-c", ALLOCATE, env=env | {"RANK": rank}, stdin=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    for rank, mib in zip(ranks, (12000, 5000), strict=True):
        print(mib, file=rank.stdin, flush=True)

    expected = (non_torch, 20000 + CONTEXT, ROOM - 37000 - 2 * CONTEXT)
    job = job_when(
        collector,
        lambda job: (
            [in_mib(rank, "non_torch", "other", "headroom") for rank in job["ranks"]] == [expected] * 2
            and any(alert["name"] == "ForeignProcess" for alert in job["alerts"])
        ),
    )
    [alert] = [alert for alert in job["alerts"] if alert["name"] == "ForeignProcess"]
    assert f"loses 19.9 GiB to {stranger}" in alert["summary"]

    print(4000, file=ranks[0].stdin, flush=True)
    [oom] = job_when(collector, lambda job: job["ooms"])["ooms"]
    assert stranger in oom["advice"][0] and "a rank of this job" in " ".join(oom["evidence"])


@pytest.mark.parametrize("condition", ["", "empty-lists"])
def test_equal_ranks_of_a_torch_with_no_uuids_are_placed_in_a_container(hosts, oldest_torch_python, condition):
    require("unshare")
    require_root("make namespaces")
    host = hosts(python=oldest_torch_python)
    set_conditions(host, condition)
    collector = host.collector()
    inside = container(host, collector, 1846000)
    probe = subprocess.check_output([RANKMEM, "probe-dir"], text=True).strip()
    for rank, gpu in enumerate("52"):
        env = {"CUDA_VISIBLE_DEVICES": gpu, "RANK": str(rank), "RANKMEM_JOB_ID": "job", "RANKMEM_ATTACH": "1"}
        inside.start(
            oldest_torch_python, PROGRAMS / "sleeper.py", env=env | {"PYTHONPATH": probe}, stdin=subprocess.PIPE
        )
    expected = [(gpu, ROOM - 30720) for gpu in (5, 2)]
    job_when(
        collector, lambda job: [(rank["gpu_index"], *in_mib(rank, "headroom")) for rank in job["ranks"]] == expected
    )


def test_sleeping_pages_are_not_in_use_while_the_process_trains_or_when_it_runs_out(host):
    def after(step, allocated):
        print(step, file=run.stdin, flush=True)
        expected = (allocated, allocated, CONTEXT, 0)
        names = "allocated", "reserved", "non_torch", "other"
        return job_when(collector, lambda job: in_mib(job["ranks"][0], *names) == expected)

    collector = host.collector()
    watched = RANKMEM, "run", "--collector", collector.target, "--job-id", "job", "--"
    run = host.start(*watched, PYTHON, PROGRAMS / "sleeper.py", stdin=subprocess.PIPE, text=True)
    for step, allocated in (
        ("", 30720),
        ("sleep", 0),
        ("train", 20480),
        ("wake", 30720),
        ("sleep", 0),
        ("train", 20480),
    ):
        job = after(step, allocated)
        assert in_mib(job["ranks"][0], "peak_allocated") == (30720,)
        assert in_mib(job["ranks"][0], "headroom")[0] >= ROOM - 30720
        assert not job["alerts"]

    print("overflow", file=run.stdin, flush=True)
    [oom] = job_when(collector, lambda job: job["ooms"])["ooms"]
    assert (oom["cause"], oom["allocated_bytes"]) == ("capacity", 20480 * MIB)


@pytest.mark.parametrize(("how", "nvml_ms"), [("at-once", 0), ("moving", 0), ("at-once", 1500)])
def test_a_short_job_has_its_headroom(host, how, nvml_ms):
    _, [job] = host.watch(PYTHON, PROGRAMS / "short_job.py", how, env={"GPUSIM_NVML_MS": str(nvml_ms)})
    peak, headroom = in_mib(job["ranks"][0], "peak_allocated", "headroom")
    assert ROOM <= peak + headroom <= ROOM + CONTEXT
