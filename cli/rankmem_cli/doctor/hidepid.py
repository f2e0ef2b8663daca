"""Does /proc show the agent other users' processes?"""

import contextlib
import os
import re
from pathlib import Path

from rankmem_cli.doctor.finding import Finding

_HIDEPID = re.compile(r"hidepid=(?!0|off)\w+")


def check(agents_socket: str | None) -> Finding:
    """Judges for the agent's user, who owns its socket, or with no agent for this command's."""
    options = _options_of_proc()
    if not (hidepid := _HIDEPID.search(options)):
        return Finding("hidepid", "ok", "/proc shows every user's processes")
    who, uid = "this command", os.geteuid()
    with contextlib.suppress(OSError):
        who, uid = ("the agent", os.stat(agents_socket).st_uid) if agents_socket else (who, uid)
    if uid == 0:
        return Finding("hidepid", "ok", f"/proc has {hidepid[0]}, but {who} runs as root")
    detail = (
        f"/proc has {hidepid[0]}, so unless it is exempt {who} sees no process of other users: "
        "their ranks have no host memory, their jobs with no probe are missed, and neighbours have no name"
    )
    if group := re.search(r"\bgid=(\d+)", options):
        fix = f"Put the agent's user in group {group[1]}: SupplementaryGroups={group[1]} in its unit."
    else:
        fix = "Exempt a group with `mount -o remount,gid=GROUP /proc`, and put the agent's user in it."
    return Finding("hidepid", "warning", detail, fix)


def _options_of_proc() -> str:
    try:
        mounts = [line.split() for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines()]
    except OSError:
        return ""
    return next((fields[3] for fields in reversed(mounts) if fields[1:3] == ["/proc", "proc"]), "")  # the topmost
