"""`rankmem probe-dir`: the folder that gives any Python the probe."""

import click

from rankmem_cli.probe_path import probe_folder


@click.command("probe-dir")
def probe_dir() -> None:
    """Print a folder for PYTHONPATH that holds only the probe."""
    click.echo(probe_folder())
