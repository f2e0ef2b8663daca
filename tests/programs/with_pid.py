"""with_pid.py PID COMMAND...  Runs the command under that PID. For root, in a PID namespace made for the purpose."""

import os
import sys
from pathlib import Path

wanted = int(sys.argv[1])
while True:
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(wanted - 1))
    if not (child := os.fork()):
        if os.getpid() == wanted:
            os.execv(sys.argv[2], sys.argv[2:])
        os._exit(0)
    _, status = os.waitpid(child, 0)
    if child == wanted:
        sys.exit(os.waitstatus_to_exitcode(status))
