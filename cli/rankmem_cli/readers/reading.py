"""Reads one file with every reader, since a log and nvidia-smi output are often pasted together."""

import io
from dataclasses import dataclass, replace

from rankmem_cli.readers.decoding import Chunks
from rankmem_cli.readers.excerpt import take_excerpt
from rankmem_cli.readers.lines import clean_lines
from rankmem_cli.readers.oom_log import ParsedLog, read_oom_log
from rankmem_cli.readers.smi_csv import has_unlabelled_rows, read_csv
from rankmem_cli.readers.smi_query import read_queries
from rankmem_cli.readers.smi_sample import SmiSample
from rankmem_cli.readers.smi_table import read_tables

_FIRST_OOMS, _LAST_OOMS = 9000, 1000


@dataclass(frozen=True)
class Reading:
    log: ParsedLog
    samples: list[SmiSample]
    notes: list[str]  # about what could not be read


def read(stream: io.BufferedIOBase) -> Reading:
    chunks = Chunks(stream)
    excerpt = take_excerpt(chunks)
    lines = clean_lines(excerpt.text)
    log, samples = read_oom_log(lines), [*read_tables(lines), *read_queries(lines), *read_csv(lines)]
    notes = []
    if chunks.damaged:
        notes.append("The compressed data breaks off; what comes before the break was read.")
    too_many = len(log.ooms) > _FIRST_OOMS + _LAST_OOMS
    if too_many:
        log = replace(log, ooms=log.ooms[:_FIRST_OOMS] + log.ooms[-_LAST_OOMS:])
    if too_many or excerpt.misses_ooms:
        notes.append("There are too many OOM messages to list: only the first and the last ones were read.")
    if len(samples) > 1 and not excerpt.whole:
        notes.append("The file is large: only its first and last nvidia-smi samples were read.")
    if not samples and not log.ooms and has_unlabelled_rows(lines):
        notes.append(
            "This looks like nvidia-smi CSV with no header, so its columns cannot be told apart. "
            "Add the header, or the nvidia-smi command, as the first line."
        )
    return Reading(log, samples, notes)
