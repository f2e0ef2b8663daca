"""Does the probe support the torch of the jobs' Python, and can it install its hooks there?"""

import os
import re

from rankmem_cli.doctor.finding import Finding
from rankmem_cli.doctor.hooks import fix_for
from rankmem_cli.doctor.job_python import run_snippet
from rankmem_cli.probe_path import python_path_with_probe
from rankmem_core.report.hook_faults import HookFault
from rankmem_proto.address import SetupError

IMPORT_SECONDS = 40.0  # torch is slow to load from a shared file system
# Importing torch does not initialise CUDA.
_SNIPPET = """
answer = {}
try:
    import torch
    answer["version"] = str(torch.__version__)
except Exception as error:
    if getattr(error, "name", None) != "torch" or not isinstance(error, ImportError):
        answer["error"] = "%s: %s" % (type(error).__name__, error)
if "version" in answer and getattr(sys.modules.get("rankmem"), "_attached", False):
    try:
        from rankmem import _faults, _versions
    except ImportError:  # an older probe, installed in the job's own environment
        pass
    else:
        answer.update(oldest=_versions.OLDEST_TORCH, faults=_faults.listed())
"""


def check(python: str) -> list[Finding]:
    env = {"PYTHONPATH": python_path_with_probe(), "RANKMEM_SOCKET": os.devnull}  # so that no agent takes it for a job
    by_hand = f"Try `{python} -c 'import torch'`, or name the jobs' Python with --python."
    try:
        answer = run_snippet(python, _SNIPPET, env, IMPORT_SECONDS)
    except SetupError as error:
        return [Finding("torch", "warning", f"it could not be checked: {error}", by_hand)]
    if "error" in answer:
        return [Finding("torch", "failed", f"{python} cannot import it: {answer['error'][:200]}", by_hand)]
    if "version" not in answer:
        return [Finding("torch", "skipped", f"{python} has no torch")]
    name = f"torch {answer['version']}"
    if "faults" not in answer:
        return [Finding("torch", "ok", f"{name} loads, but no probe there tells of its hooks")]
    release = [int(number) for number in re.findall(r"\d+", answer["version"])[:2]]
    if len(release) == 2 and release < answer["oldest"]:
        oldest = ".".join(map(str, answer["oldest"]))
        fix = f"Use torch {oldest} or later. Until then its jobs are watched through NVML alone."
        return [Finding("torch", "failed", f"{name} is too old, so the probe stands down", fix)]
    faults = [HookFault(*fault) for fault in answer["faults"]]
    warnings = [Finding("torch", "warning", f"on {name}, {fault.describe()}", fix_for(fault)) for fault in faults]
    return warnings or [Finding("torch", "ok", f"{name} takes every hook that the probe sets before CUDA starts")]
