"""The one command: runs each module here that defines `measure(quick)`, and prints the rows as a Markdown table."""

import argparse
import importlib
import os
import platform
import re
from pathlib import Path

import psutil

from benchmarks.table import HEADER


def names() -> list[str]:
    """Found by reading, so that a benchmark's libraries are needed only to run that one."""
    modules = sorted(Path(__file__).parent.glob("*.py"))
    return [path.stem for path in modules if re.search(r"^def measure\(quick\b", path.read_text(), re.MULTILINE)]


def hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}, "
        f"Python {platform.python_version()}. Load at the start: {os.getloadavg()[0]:.1f}."
    )


def main() -> None:
    known = names()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measures what rankmem costs.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--quick", action="store_true", help="only show that they run: tiny loads, and no peers")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"no benchmark is named {unknown[0]!r}; there are {', '.join(known)}")
    print(hardware(), "", HEADER, sep="\n", flush=True)
    for name in arguments.names or known:
        for row in importlib.import_module(f"benchmarks.{name}").measure(arguments.quick):
            print(row.markdown(), flush=True)


if __name__ == "__main__":
    main()
