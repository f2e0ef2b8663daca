"""Starts the `rankmem` command."""

import os
import sys


def start() -> None:
    # PYTHONPATH is set for the job, whose own click.py or secrets.py must not stand in for ours.
    jobs_entries = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    sys.path.sort(key=lambda entry: os.path.abspath(entry) in jobs_entries)
    from rankmem_cli.main import main

    main()


if __name__ == "__main__":
    start()
