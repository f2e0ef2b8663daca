"""Runs a snippet of code in the Python that jobs use, and returns its answer."""

import json
import os
import subprocess
import tempfile
from typing import Any

from rankmem_proto.address import SetupError

_MARK = "rankmem-doctor "
_PROGRAM = """
import sys
if not sys.path[0]:
    del sys.path[0]
import json
{snippet}
print("\\n{mark}" + json.dumps(answer))
"""


def run_snippet(python: str, snippet: str, env: dict[str, str], seconds: float, *arguments: str) -> Any:
    """`snippet` sets `answer`. It must use old syntax, since that Python may be too old for the probe."""
    command = [python, "-c", _PROGRAM.format(snippet=snippet, mark=_MARK), *arguments]
    with tempfile.TemporaryFile("w+", errors="replace") as output:  # a wrapper's children would hold a pipe open
        try:
            subprocess.run(
                command, env=os.environ | env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            raise SetupError(f"{python} did not answer in {seconds:.0f} s") from None
        except OSError as error:
            raise SetupError(f"cannot run {python}: {error.strerror}") from None
        output.seek(0)
        lines = output.read(1 << 20).splitlines()
    for line in lines:
        if line.startswith(_MARK + "{"):
            return json.loads(line.removeprefix(_MARK))
    raise SetupError(f"{python} did not answer as a Python does: {lines[-1][:200] if lines else 'it printed nothing'}")
