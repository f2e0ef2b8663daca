"""`rankmem report`: a job's summary again."""

import json

import click

from rankmem_cli import options
from rankmem_cli.past.sources import Sources, source_flags, warn
from rankmem_cli.views.stored_job import print_stored_job


@click.command()
@options.flag("--timeline", is_flag=True, help="Print JSON, with each rank's memory over time.")
@source_flags
@click.argument("job")
def report(sources: Sources, wants_json: bool, timeline: bool, job: str) -> None:
    """Sum up a live or finished job.

    JOB is its id, or a prefix that only one id has. That is the id's newest run; JOB@2 is the one before it.
    """
    document = sources.find(job, with_timeline=timeline)
    if wants_json or timeline:
        click.echo(json.dumps({"jobs": [document]}, indent=2))
    else:
        print_stored_job(document)
        name = document["name"]
        if (runs := sources.runs_of(name)) > 1:
            warn(f"this is the newest of {runs} runs of {name}; the one before it is {name}@2")
