"""The shipped units, by systemd-analyze and under a real systemd."""

import contextlib
import os
import secrets
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.host import PYTHON, RANKMEM, TESTS
from support.programs import require
from support.prometheus import DEPLOY
from support.waiting import wait_for

UNITS = sorted((DEPLOY / "systemd").glob("*.service"))
SERVICES = [unit.stem for unit in UNITS]
INSTALLED = "/opt/rankmem/bin/rankmem"
GIB = 1 << 30
JOB = f"import rankmem, time, torch; rankmem.attach(); held = torch.empty({GIB // 4}, device='cuda'); time.sleep(600)"
# A plain socket, since this runs many times and urllib is slow to import.
SCRAPE = """
import socket
with socket.create_connection(("127.0.0.1", 19471), 30) as collector:
    collector.sendall(b"GET /metrics HTTP/1.0\\r\\n\\r\\n")
    print(collector.makefile().read().partition("\\n\\n")[2])
"""
each_unit = pytest.mark.parametrize("unit", UNITS, ids=SERVICES)


def analyze(*arguments):
    require("systemd-analyze")
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)


@each_unit
def test_verify_has_nothing_to_say(unit, tmp_path):
    copy = tmp_path / unit.name
    copy.write_text(unit.read_text().replace(INSTALLED, RANKMEM))  # it checks that the program exists
    result = analyze("verify", copy)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@each_unit
def test_exposure_is_at_most_3(unit):
    result = analyze("security", "--offline=true", "--threshold=30", unit)
    assert result.returncode == 0, result.stdout + result.stderr


def lay_out(files, gpusim):
    """Writes the machine's files, and returns the folders that it borrows. None can stay in a home folder."""
    python = f"/opt/python/bin/python{sysconfig.get_python_version()}"
    sources = [f"/opt/checkout/{folder}" for folder in ("probe", "proto", "agent", "collector", "cli")]
    environment = (
        f"PYTHONPATH={':'.join(sources)}:/opt/packages\n"
        "LD_LIBRARY_PATH=/opt/python/lib:/opt/gpusim\n"
        "GPUSIM_LEDGER=/dev/gpusim\n"  # in /dev, so that hardening which hides /dev/nvidia* hides this too
    )
    texts = {
        INSTALLED: f"#!{python}\nfrom rankmem_cli.main import main\nmain()\n",
        "/etc/passwd": "root:x:0:0::/:/bin/sh\nann:x:1234:1234::/:/bin/sh\n",
        "/etc/group": "root:x:0:\nann:x:1234:\n",
        "/etc/sysusers.d/rankmem.conf": (DEPLOY / "systemd/rankmem.sysusers").read_text(),
        "/etc/rankmem/agent.env": environment + "RANKMEM_NODE=gpu-7\n",
        "/etc/rankmem/collector.env": environment,
        "/etc/job.env": environment + "LD_PRELOAD=/opt/gpusim/libcuda.so.1\nRANKMEM_JOB_ID=anns-job\n",
        "/units/job.service": f'[Service]\nUser=ann\nEnvironmentFile=/etc/job.env\nExecStart={python} -c "{JOB}"\n',
        "/units/service.d/output.conf": "[Service]\nStandardOutput=append:/var/output\n",  # there is no journal
        **{f"/units/{name}.target": "[Unit]\nDefaultDependencies=no\n" for name in ("sysinit", "basic", "test")},
        **{f"/units/{unit.name}": unit.read_text() for unit in UNITS},
    }
    for name, text in texts.items():
        path = files / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (files / INSTALLED.lstrip("/")).chmod(0o755)
    borrowed = {"python": sys.base_prefix, "packages": sysconfig.get_path("purelib"), "checkout": TESTS.parent}
    return [f"{source}:/opt/{name}" for name, source in (borrowed | {"gpusim": gpusim}).items()]


class Machine:
    def __init__(self, pid):
        self._enter = ["nsenter", f"--target={pid}"]
        self.root = Path(f"/proc/{pid}/root")

    def systemctl(self, *arguments):
        command = [*self._enter, "--mount", "--pid", "--net", "systemctl", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env={"PATH": "/usr/bin:/usr/sbin"})
        assert result.returncode == 0, result.stderr + self.output()
        return result.stdout.strip()

    def show(self, service, name):
        return self.systemctl("show", "--value", f"--property={name}", service)

    def output(self):
        log = self.root / "var/output"
        return log.read_text() if log.exists() else ""

    def shows(self, name, **labels):
        """Waits for a sample above zero in /metrics, and returns its value."""

        def found():
            scrape = subprocess.run([*self._enter, "--net", PYTHON, "-IS", "-c", SCRAPE], capture_output=True)
            samples = (s for family in text_string_to_metric_families(scrape.stdout.decode()) for s in family.samples)
            return max((s.value for s in samples if s.name == name and labels.items() <= s.labels.items()), default=0)

        return wait_for(found, lambda: f"{name} {labels}; the services said:\n{self.output()}")


@pytest.fixture
def cgroup():
    mounts = [each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    if os.geteuid() or not mounts or not os.access(Path(mounts[0], own), os.W_OK):
        pytest.skip("booting systemd needs root and a writable cgroup2 mount")
    folder = Path(mounts[0], own, f"rankmem-test-{secrets.token_hex(4)}")
    folder.mkdir()
    yield folder
    wait_for(lambda: "populated 0" in (folder / "cgroup.events").read_text(), "systemd's processes to end")
    for child, _, _ in os.walk(folder, topdown=False):
        os.rmdir(child)


@pytest.fixture
def machine(cgroup, host):
    require("systemctl", "systemd-sysusers", "unshare", "nsenter", "setpriv")
    files = host.folder / "files"
    views = lay_out(files, gpusim=host.env["LD_LIBRARY_PATH"].split(":")[0])
    boot = host.start(Path(__file__).with_name("boot-systemd"), cgroup, files, *views, env={"LD_PRELOAD": ""})

    def booted():
        assert boot.poll() is None, boot.output
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(boot.pid).children():
                if child.name() == "systemd" and Path(f"/proc/{child.pid}/root/run/systemd/private").exists():
                    return Machine(child.pid)
        return None

    machine = wait_for(booted, lambda: f"systemd:\n{boot.output}")
    ledger = machine.root / "dev/gpusim"
    ledger.touch()
    ledger.chmod(0o666)
    return machine


def test_the_units_serve_another_users_job_and_come_back_from_a_kill_and_a_freeze(machine):
    def sees_the_job():
        assert machine.shows("rankmem_rank_allocated_bytes", job_id="anns-job", node="gpu-7") == GIB
        machine.shows("rankmem_job_info", job_id="anns-job", user="ann")  # the kernel's word on who it is
        machine.shows("rankmem_rank_non_torch_bytes", job_id="anns-job")  # NVML, joined on the PID
        machine.shows("rankmem_rank_host_bytes", job_id="anns-job")  # another user's /proc

    def comes_back_from(signal):
        before = {service: machine.show(service, "MainPID") for service in SERVICES}
        machine.systemctl("kill", "--kill-whom=main", f"--signal={signal}", *SERVICES)

        def is_back(service):
            return (
                machine.show(service, "MainPID") != before[service] and machine.show(service, "SubState") == "running"
            )

        wait_for(lambda: all(map(is_back, SERVICES)), lambda: f"a restart after {signal}:\n{machine.output()}")
        sees_the_job()

    machine.systemctl("start", *SERVICES, "job")  # returns once each service has said that it is ready
    sees_the_job()
    for service in SERVICES:
        assert (machine.root / "var/lib" / service).stat().st_uid == int(machine.show(service, "UID")) != 0
    socket_folder = os.open(machine.root / "run/rankmem", os.O_PATH)  # held as a container's mount holds it
    machine.shows("process_resident_memory_bytes")

    comes_back_from("KILL")

    assert all(machine.show(service, "WatchdogUSec") == "1min" for service in SERVICES)
    (machine.root / "units/service.d/impatient.conf").write_text("[Service]\nWatchdogSec=8\nTimeoutStopSec=1\n")
    machine.systemctl("daemon-reload")
    machine.systemctl("restart", *SERVICES)
    comes_back_from("STOP")

    assert os.access("agent.sock", os.F_OK, dir_fd=socket_folder)
    os.close(socket_folder)
    assert "Traceback" not in machine.output()
