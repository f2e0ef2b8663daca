"""`rankmem jobs`: live and finished jobs."""

import click

from rankmem_cli import options
from rankmem_cli.past.sources import Sources, source_flags
from rankmem_cli.views.job_list import job_list
from rankmem_cli.views.tables import show, text
from rankmem_core.report.codec import indented_json


@click.command()
@options.flag("--limit", type=options.COUNT, default=40, show_default=True, help="How many; 0 for all.")
@source_flags
def jobs(sources: Sources, wants_json: bool, limit: int) -> None:
    """List live and finished jobs, newest first."""
    entries = sources.entries(limit + 1 if limit else None)
    shown = entries[: limit or None]
    if wants_json:
        click.echo(indented_json({"jobs": shown, "has_more": len(shown) < len(entries)}))
    elif shown:
        show(job_list(shown, has_more=len(shown) < len(entries)))
    else:
        show([text(f"No jobs {sources.description}. `rankmem run -- COMMAND` watches one.")])
