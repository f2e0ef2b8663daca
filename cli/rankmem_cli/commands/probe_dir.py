"""`rankmem probe-dir`: the folder that gives any Python the probe."""

from pathlib import Path

import click


def probe_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    packed = package / "probe_dir"  # a wheel carries a copy; a checkout has the original
    return packed if packed.is_dir() else package.parents[1] / "probe"


@click.command("probe-dir")
def probe_dir() -> None:
    """Print a folder for PYTHONPATH that holds only the probe."""
    click.echo(probe_folder())
