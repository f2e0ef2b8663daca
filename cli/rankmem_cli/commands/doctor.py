"""`rankmem doctor`: checks each link from the driver to the collector."""

import dataclasses
import json
import shutil
import sys

import click

from rankmem_cli import daemon, options
from rankmem_cli.trust_options import client_flags
from rankmem_cli.views.tables import text
from rankmem_proto.trust import ClientTrust

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


@click.command(short_help="Check each link from the driver to the collector.")
@options.json
@options.agent_socket()
@options.flag(
    "--python",
    metavar="PATH",
    default=lambda: shutil.which("python3") or sys.executable,
    help="The Python that jobs use.  [default: python3]",
)
@options.flag("--collector", type=options.ADDRESSES, help="Also try each of these collectors directly.")
@client_flags
def doctor(wants_json: bool, socket_path: str, python: str, collector: str | None, trust: ClientTrust) -> None:
    """Check each link from the driver to the collector, and say how to mend it.

    Exits 1 if a check fails.
    """
    daemon.quieten_grpc()
    from rankmem_cli.doctor.runner import run_checks

    findings = run_checks(socket_path, python, collector, trust)
    passed = all(finding.status != "failed" for finding in findings)
    if wants_json:
        click.echo(json.dumps({"ok": passed, "checks": [dataclasses.asdict(each) for each in findings]}, indent=2))
    else:
        for finding in findings:
            status = click.style(f"{finding.status:8}", fg=_COLOURS[finding.status])
            click.echo(f"{status}{finding.check:15}{text(finding.detail)}")
            if finding.fix:
                click.echo(f"{'':23}{text(finding.fix)}")
    sys.exit(0 if passed else 1)
