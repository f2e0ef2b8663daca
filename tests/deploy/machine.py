"""A throwaway machine with a real systemd, on which deploy/install can run as root."""

import contextlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil

from support.host import TESTS, series_in
from support.programs import require
from support.waiting import wait_for

PYTHON = f"/opt/python/bin/python{sysconfig.get_python_version()}"
INSTALL = "/opt/checkout/deploy/install"
ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/bin:/usr/sbin",
    "LD_LIBRARY_PATH": "/opt/python/lib:/opt/gpusim",
    "GPUSIM_LEDGER": "/dev/gpusim",  # in /dev, so that hardening which hides /dev/nvidia* hides this too
}
FILES = {
    "/etc/passwd": "root:x:0:0::/:/bin/sh\nann:x:1234:1234::/:/bin/sh\nprometheus:x:1235:1235::/:/bin/sh\n",
    "/etc/group": "root:x:0:\nann:x:1234:\nprometheus:x:1235:\n",
    "/etc/systemd/system/multi-user.target.wants/.keep": "",
    "/units/service.d/machine.conf": "[Service]\nStandardOutput=append:/var/output\n"  # there is no journal
    + "".join(f"Environment={name}={value}\n" for name, value in ENVIRONMENT.items()),
    **{f"/units/{name}.target": "[Unit]\nDefaultDependencies=no\n" for name in ("sysinit", "basic", "test")},
}


def boot(host, cgroup):
    require("systemctl", "systemd-sysusers", "unshare", "nsenter", "setpriv", "curl")
    files = host.folder / "files"
    for name, text in FILES.items():
        _write(files, name, text)
    borrowed = {  # none can stay in a home folder
        "python": sys.base_prefix,
        "packages": sysconfig.get_path("purelib"),
        "checkout": TESTS.parent,
        "gpusim": host.env["LD_LIBRARY_PATH"].split(":")[0],
    }
    views = [f"{source}:/opt/{name}" for name, source in borrowed.items()]
    script = host.start(Path(__file__).with_name("boot-systemd"), cgroup, files, *views, env={"LD_PRELOAD": ""})

    def booted():
        assert script.poll() is None, script.output
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(script.pid).children():
                if child.name() == "systemd" and Path(f"/proc/{child.pid}/root/run/systemd/private").exists():
                    return Machine(child.pid)
        return None

    machine = wait_for(booted, lambda: f"systemd:\n{script.output}")
    machine.write("/dev/gpusim", "").chmod(0o666)
    return machine


def _write(root, name, text):
    path = root / name.lstrip("/")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


class Machine:
    def __init__(self, pid):
        self._enter = ["nsenter", f"--target={pid}", "--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup"]
        self.root = Path(f"/proc/{pid}/root")
        self.metrics = "http://127.0.0.1:19471/metrics"

    def write(self, name, text):
        return _write(self.root, name, text)

    def read(self, name):
        return (self.root / name.lstrip("/")).read_text()

    def run(self, *command, user="root"):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        return subprocess.run([*self._enter, *become, *command], capture_output=True, text=True, env=ENVIRONMENT)

    def check(self, *command, **how):
        result = self.run(*command, **how)
        assert result.returncode == 0, result.stdout + result.stderr + self.output()
        return result.stdout.strip()

    def systemctl(self, *arguments):
        return self.check("systemctl", *arguments)

    def show(self, service, name):
        return self.systemctl("show", "--value", f"--property={name}", service)

    def output(self):
        return self.read("/var/output") if os.path.exists(self.root / "var/output") else ""

    def scrape(self):
        token = self.read("/etc/rankmem/reader.token").strip()
        return self.run("curl", "-s", "--cacert", "/etc/rankmem/ca.pem", "--oauth2-bearer", token, self.metrics).stdout

    def shows(self, name, **labels):
        """Waits for a sample above zero in /metrics, and returns its value."""

        def found():
            return max((each.value for each in series_in(self.scrape(), name, **labels)), default=0)

        return wait_for(found, lambda: f"{name} {labels}; the services said:\n{self.output()}")
