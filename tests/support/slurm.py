"""A real Slurm of one node and four CPUs."""

import secrets

from support.programs import require
from support.sandbox import NAME, Sandbox
from support.waiting import wait_for

_CONFIGURATION = f"""
ClusterName=test
SlurmctldHost={NAME}(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
MessageTimeout=60
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName={NAME} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes={NAME} Default=YES
"""


class Slurm(Sandbox):
    def __init__(self, host, task_prolog):
        require("munged", "slurmctld", "slurmd", "sinfo", "srun", "sbatch", "squeue")
        super().__init__(host)
        self.write("/etc/slurm/slurm.conf", f"{_CONFIGURATION}TaskProlog={task_prolog}\n")
        self.write("/run/munge.key", secrets.token_hex(32), mode=0o600)
        files = [f"--{kind}-file=/run/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start("munged", "--foreground", "--force", "--socket=/run/munge.socket", *files)
        wait_for(self.path("/run/munge.socket").exists, "munge's socket")
        controller = self.start("slurmctld", "-D")
        controller.says("Running as primary controller")
        node = self.start("slurmd", "-D")
        wait_for(self._is_idle, lambda: f"the node:\n{controller.output}{node.output}")

    def as_user(self, folder):
        """Goes before a command, which then runs in `folder` with none of the harness's settings for rankmem."""
        unset = [f"--unset={name}" for name in self.host.env if name.startswith("RANKMEM_")]
        return ["env", *unset, f"--chdir={folder}"]

    def _is_idle(self):
        return self.finish("sinfo", "--noheader", "--format=%t").stdout == "idle\n"
