"""Guesses the job of a process that has no probe, from its launcher and its cgroup."""

import re

import psutil

from rankmem import _identity
from rankmem_proto.v1.rank_pb2 import Identity

_SLURM = re.compile(r"/(?:job_(\d+)|(s[0-9A-Z]{13}))(?:/step_(\d+))?(?:/|$)")
_POD = re.compile(r"pod([0-9a-f]{8})[-_][0-9a-f]{4}")
_CONTAINER = re.compile(r"(?:docker|libpod)[-/]([0-9a-f]{12})")
_LAUNCHER = re.compile(r"python|torchrun|pt_elastic|deepspeed|accelerate|mpirun|mpiexec|orted|prted|prterun|hydra_pmi")


def guess_identity(process: psutil.Process, cgroup: str, node: str) -> Identity:
    try:
        env = process.environ()  # read and dropped: only what is worked out from it is kept
    except psutil.AccessDenied:
        env = {}
    parent = process.parent()
    head = parent if parent is not None and _LAUNCHER.match(parent.name()) else process
    return identity_from(env, cgroup, _identity.Process(host=node, family=f"{head.pid}-{head.create_time():.0f}"))


def identity_from(env: dict[str, str], cgroup: str, process: _identity.Process) -> Identity:
    if slurm := _SLURM.search(cgroup):
        env = {"SLURM_JOB_ID": slurm[1] or slurm[2], "SLURM_STEP_ID": slurm[3] or ""} | env
    place = _identity.resolve(env, process)
    job_id = place.job_id
    if job_id.startswith("job-") and place.rank is None and "RANKMEM_JOB_ID" not in env:
        if pod := _POD.search(cgroup):
            job_id = f"pod-{pod[1]}"
        elif container := _CONTAINER.search(cgroup):
            job_id = f"container-{container[1]}"
    return Identity(
        job_id=_text(job_id),
        run_id=_text(env.get("RANKMEM_RUN_ID", "")),
        rank=place.rank,
        world_size=place.world_size,
        launcher=place.launcher,
    )


def _text(value: str) -> str:
    return value[:200].encode(errors="replace").decode()
