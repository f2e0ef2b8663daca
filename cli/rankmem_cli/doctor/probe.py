"""Does the probe attach in the jobs' Python, and can it reach the agent from there?"""

import os
from typing import Any

from rankmem_cli.doctor.finding import Finding
from rankmem_cli.doctor.job_python import run_snippet
from rankmem_cli.probe_path import probe_folder, python_path_with_probe
from rankmem_proto.address import SetupError

START_SECONDS = 20.0
_SNIPPET = """
import socket
connection = socket.socket(socket.AF_UNIX)
connection.settimeout(5)
answer = dict(
    version=list(sys.version_info[:3]),
    attached=getattr(sys.modules.get("rankmem"), "_attached", False),
    connects=not sys.argv[1] or connection.connect_ex(sys.argv[1]) == 0,
)
"""


def check(python: str, socket_path: str | None) -> Finding:
    """`socket_path` is None unless an agent answers there."""
    folder, with_probe = probe_folder(), python_path_with_probe()
    try:
        as_it_is = _ask(python, socket_path, {})
        answer = as_it_is if as_it_is["attached"] else _ask(python, socket_path, {"PYTHONPATH": with_probe})
    except SetupError as error:
        return Finding("probe", "failed", str(error), "Name a Python that runs with --python.")
    name = f"{python} ({'.'.join(map(str, answer['version']))})"
    if answer["version"] < [3, 8]:
        fix = "Use Python 3.8 or later. Until then its jobs are watched through NVML alone."
        return Finding("probe", "failed", f"{name} is too old for the probe", fix)
    if not answer["attached"]:
        fix = (
            f"Unset RANKMEM_ATTACH, do not start it with -E, -I or -S, and let it read {folder}. "
            "Or call rankmem.attach() in the job."
        )
        return Finding("probe", "failed", f"it does not attach in {name}, even from PYTHONPATH", fix)
    if not answer["connects"]:
        fix = "Mount the socket's folder wherever that Python runs."
        return Finding("probe", "failed", f"it attaches in {name}, which cannot reach {socket_path}", fix)
    how = "with this environment" if as_it_is["attached"] else f"under `rankmem run`, or with {folder} on PYTHONPATH"
    return Finding("probe", "ok", f"it attaches in {name} {how}")


def _ask(python: str, socket_path: str | None, env: dict[str, str]) -> Any:
    return run_snippet(python, _SNIPPET, env, START_SECONDS, os.path.abspath(socket_path) if socket_path else "")
