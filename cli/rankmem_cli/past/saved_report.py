"""Reads back what `--report` or `rankmem report --json` wrote, however it has been saved since."""

import io
import json
import re
from typing import Any, cast

import click

from rankmem_cli.past import names
from rankmem_cli.readers.decoding import UnreadableError, whole_text
from rankmem_collector.history.records import Document

LIMIT_BYTES = 128 << 20
_FENCED = re.compile(r"```\w*\s(.*)```", re.DOTALL)  # as it is pasted in an issue


def read_job(path: str, wanted: str | None) -> Document:
    """The file's only job, or the one that is `wanted`."""
    try:
        jobs = _jobs(_parsed(path))
    except (OSError, UnreadableError) as error:
        raise click.ClickException(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    jobs = names.named([{key: job[key] for key in job if key != "name"} for job in reversed(jobs)])
    if wanted is not None:
        return names.choose(jobs, wanted, f"in {path}")
    if len(jobs) > 1:
        choices = names.listed([job["name"] for job in reversed(jobs)])
        raise click.ClickException(f"{path} holds {len(jobs)} jobs ({choices}); choose one as {path}:JOB")
    return jobs[0]


def _parsed(path: str) -> Any:
    with click.open_file(path, "rb") as stream:
        text = whole_text(cast(io.BufferedIOBase, stream), LIMIT_BYTES)
    if fenced := _FENCED.fullmatch(text.lstrip()):
        text = fenced[1]
    if not text:
        raise UnreadableError("it is empty")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UnreadableError(f"it is not JSON ({error.msg}: line {error.lineno}, column {error.colno})") from None
    except (RecursionError, ValueError):  # nested too deep, or a number of thousands of digits
        return None


def _jobs(content: Any) -> list[Document]:
    """What `jq .jobs` and `jq .jobs[0]` leave of a report is as good."""
    jobs = content.get("jobs", [content]) if isinstance(content, dict) else content
    if not isinstance(jobs, list) or not all(
        isinstance(job, dict) and isinstance(job.get("ranks"), list) for job in jobs
    ):
        raise UnreadableError("it is not a report from --report or `rankmem report --json`")
    if not jobs:
        raise UnreadableError("it holds no job")
    return jobs
