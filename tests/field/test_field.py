"""Runs the jobs of this folder under `rankmem run`, and holds each to its label."""

import contextlib
import json
import re
import subprocess

import pytest

from scenarios.catalogue import FIELD_JOBS
from scenarios.scorecard import LEAD_SECONDS
from support.host import RANKMEM, command_of
from support.programs import require, require_root

TOPICS = ("harm", "paging", "stacks", "variants")
# NVML lists the host's PIDs, which match none in the container.
CONTAINER = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "env", "GPUSIM_PID_OFFSET=1846000")


def named(*topics):
    return [name for name, label in FIELD_JOBS.items() if label["topic"] in topics]


def oom_faults(expected, oom, loud):
    if oom["rank"] not in expected["ranks"]:
        yield f"blamed rank {oom['rank']}"
    if oom["cause"] not in expected["causes"]:
        yield f"cause {oom['cause']}, not {' or '.join(expected['causes'])}"
    warned = [alert["fired_at"] for alert in loud if alert["name"] == "OomRisk" and alert["rank"] in expected["ranks"]]
    lead = oom["at"] - min(warned, default=oom["at"])
    if expected.get("foreseeable") and lead < LEAD_SECONDS:
        yield f"warned {lead:.0f} s ahead"
    paged = [alert["fired_at"] for alert in loud if alert["name"] == "OutOfMemory"]
    delay = min(paged, default=float("inf")) - oom["at"]
    if "paged_within" in expected and delay > expected["paged_within"]:
        yield f"paged after {delay:.0f} s"


def faults(label, status, job, printed):
    loud = [alert for alert in job["alerts"] if alert["severity"] != "info"]
    fatal = [oom for oom in job["ooms"] if oom["fatal"]]
    if bool(status) != label["fails"]:
        yield f"exit status {status}"
    if len(job["ranks"]) != label["ranks"]:
        yield f"{len(job['ranks'])} ranks of {label['ranks']}"
    if (steps := min((rank["steps"] or 0 for rank in job["ranks"]), default=0)) < label.get("steps", 0):
        yield f"{steps} steps"
    if bool(fatal) != bool(label["oom"]):
        yield f"{len(fatal)} fatal OOMs"
    elif fatal:
        yield from oom_faults(label["oom"], fatal[0], loud)
    if label.get("quiet") and loud:
        yield f"false alarm: {', '.join(alert['name'] for alert in loud)}"
    for pattern in label.get("never", []):
        if re.search(pattern, " ".join(printed.split()), re.IGNORECASE):
            yield f"said /{pattern}/"


def check(host, label):
    if container := CONTAINER if label.get("container") else ():
        require("unshare")
        require_root("make a PID namespace")
    report = host.folder / "report.json"
    watch = (RANKMEM, "run", "--report", report, "--job-id", "field", "--")
    run = host.start(*container, *watch, *command_of(label, host.python), env=label["env"], cwd=label["folder"])
    with contextlib.suppress(subprocess.TimeoutExpired):
        run.wait(min(4 * label["seconds"], 280))  # the label's limit is for an idle machine
    print(run.output[-8000:])  # torch logs every OOM, and some jobs have thousands
    assert run.returncode is not None, "it hung"
    assert report.exists()
    jobs = {job["job_id"]: job for job in json.loads(report.read_text())["jobs"]}
    found = "; ".join(faults(label, run.returncode, jobs["field"], run.output))
    assert not found, found


@pytest.mark.parametrize("name", named(*TOPICS))
def test_a_job_ends_and_is_judged_as_labelled(host, name):
    check(host, FIELD_JOBS[name])


@pytest.mark.parametrize("name", named("stacks"))
def test_on_the_oldest_torch_too(hosts, oldest_torch_python, name):
    check(hosts(python=oldest_torch_python), FIELD_JOBS[name])
