"""Finds every OOM in a log, and the other signs of memory trouble."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rankmem_cli.readers.job_setup import read_phase, read_techniques, read_unsupported
from rankmem_cli.readers.lines import Line
from rankmem_cli.readers.oom_message import read_message
from rankmem_cli.readers.wordings import HOST_KILL, MENTION, RETRY, WORDINGS
from rankmem_core.oom.breakdown import Technique
from rankmem_core.oom.context import OomContext

_LONGEST_MESSAGE = 3000
_LONGEST_TRACEBACK = 20_000

_NOT_KEPT = re.compile(r"""[^!-~]+|["'`*]""")
_MESSAGES = {f"row{row}": each for row, each in enumerate(WORDINGS) if each.kind not in (HOST_KILL, RETRY)}
_START = re.compile("|".join(f"(?P<{name}>{wording.pattern})" for name, wording in _MESSAGES.items()))
_HOST_KILL = re.compile("|".join(wording.pattern for wording in WORDINGS if wording.kind == HOST_KILL))
_RETRY = re.compile("|".join(wording.pattern for wording in WORDINGS if wording.kind == RETRY))
_END = re.compile(r"butunallocated|intotalbypytorch|bcached\)")
_EXCEPTION_NAME = re.compile(r"(?:(?:torch\.(?:cuda\.)?)?outofmemory|runtime)error:(?:cuda|hip)?$")
_BYTES_WANTED = re.compile(r"alloc(?:async|ate|ating)?(\d[\d,]{0,25})bytes")
_NCCL_PREFIX = re.compile(r":\d{1,8}:\d{1,8} \[(\d{1,3})\] ")
_RANK_IN_LINE = re.compile(r"(?i)\[rank ?(\d{1,6})\]")
_SUMMARY_RANK = re.compile(r"rank {0,9}: (\d{1,6}) \(local_rank")
_SIGKILL = re.compile(
    r"(?:exit|return) ?(?:code|status)[ :=]{1,9}(?:-9|137)\b|[Ss]ignals?[ .:]{1,2}(?:9\b|SIGKILL|Killed)"
    r"|^Killed$|\d {1,3}Killed\b|: Killed$"
)


@dataclass(frozen=True)
class LoggedOom:
    context: OomContext
    rank: int | None
    is_warning: bool  # the job logged it and may have gone on


@dataclass(frozen=True)
class ParsedLog:
    ooms: list[LoggedOom]
    in_use: frozenset[Technique]
    root_cause_rank: int | None  # the failure that torchrun saw first
    retries: int
    host_kill: bool
    sigkill: bool


class _SqueezedText:
    """One process's lines, squeezed and joined, so that its wrapped messages are whole again."""

    def __init__(self, lines: Sequence[Line], numbers: list[int]) -> None:
        pieces = [_NOT_KEPT.sub("", lines[number].text).lower().replace("\\", "/") for number in numbers]
        self.text = "".join(pieces)
        self._numbers, self._starts = numbers, [0]
        for piece in pieces:
            self._starts.append(self._starts[-1] + len(piece))

    def line_number(self, position: int) -> int:
        return self._numbers[bisect_right(self._starts, position) - 1]


class _Message(NamedTuple):
    line_number: int
    kind: str
    text: str
    preceding: str


def read_oom_log(lines: Sequence[Line]) -> ParsedLog:
    texts = _texts_by_process(lines)
    everything = "\n".join(squeezed.text for squeezed in texts)
    unavailable = read_unsupported(everything)
    in_use = read_techniques(everything) - unavailable
    messages = sorted((one for squeezed in texts for one in _messages(squeezed)), key=lambda one: one.line_number)
    # A mention with no figures is a title or an echo when the message itself is there too.
    messages = [one for one in messages if one.kind != MENTION] or [one for one in messages if _is_error(one, lines)]
    summary_ranks, root_cause_rank = _torchrun_summary(lines)
    return ParsedLog(
        ooms=_ooms(messages, lines, summary_ranks, in_use, unavailable),
        in_use=in_use,
        root_cause_rank=root_cause_rank,
        retries=len(_RETRY.findall(everything)),
        host_kill=bool(_HOST_KILL.search(everything)),
        sigkill=any(_SIGKILL.search(line.text) for line in lines),
    )


def _texts_by_process(lines: Sequence[Line]) -> list[_SqueezedText]:
    numbers, origin = defaultdict(list), ""
    for number, line in enumerate(lines):
        origin = line.origin or origin  # a terminal wraps a line without repeating its prefix
        numbers[origin].append(number)
    return [_SqueezedText(lines, own) for own in numbers.values()]


def _messages(squeezed: _SqueezedText) -> Iterator[_Message]:
    starts = list(_START.finditer(squeezed.text))
    previous = 0
    for match, following in zip(starts, [*starts[1:], None], strict=False):
        start = match.start()
        end = min(start + _LONGEST_MESSAGE, following.start() if following else len(squeezed.text))
        if last_clause := _END.search(squeezed.text, start, end):
            end = last_clause.end()
        preceding = squeezed.text[max(previous, start - _LONGEST_TRACEBACK) : start]
        # The rank's prefix is on the line where the exception's name begins.
        named = _EXCEPTION_NAME.search(preceding[-40:])
        line_number = squeezed.line_number(start - (len(named[0]) if named else 0))
        yield _Message(line_number, _MESSAGES[match.lastgroup or ""].kind, squeezed.text[start:end], preceding)
        previous = start


def _is_error(mention: _Message, lines: Sequence[Line]) -> bool:
    """Whether the words report a failure, unlike those in a hint or a line of code."""
    return mention.preceding.endswith("error:") or lines[mention.line_number].text.startswith(("CUDA out", "HIP out"))


def _torchrun_summary(lines: Sequence[Line]) -> tuple[dict[int, int], int | None]:
    """The rank that each line of torchrun's closing summary is about, and the one that it calls the root cause."""
    ranks, rank, root_cause, root_cause_follows = {}, None, None, False
    for number, line in enumerate(lines):
        if match := _SUMMARY_RANK.match(line.text):
            rank = int(match[1])
            if root_cause_follows and root_cause is None:
                root_cause = rank
        elif line.text.startswith(("=====", "Root Cause")):
            rank, root_cause_follows = None, "first observed failure" in line.text
        elif rank is not None:
            ranks[number] = rank
    return ranks, root_cause


def _ooms(
    messages: list[_Message],
    lines: Sequence[Line],
    summary_ranks: dict[int, int],
    in_use: frozenset[Technique],
    unavailable: frozenset[Technique],
) -> list[LoggedOom]:
    ooms: dict[int, LoggedOom] = {}
    unsized: dict[str, int] = {}  # NCCL reports a failure in two lines, and the second has the size
    for place, message in enumerate(messages):
        line = lines[message.line_number]
        rank = summary_ranks.get(message.line_number, line.rank)
        if rank is None and (named := _RANK_IN_LINE.search(line.text, 0, 200)):
            rank = int(named[1])
        nccl = _NCCL_PREFIX.search(line.text, 0, 1000)
        thread = line.origin + (nccl[0] if nccl else "")
        if message.text.startswith("cudafailure"):
            unsized[thread] = place
        elif message.text.startswith("failedtocuda") and thread in unsized:
            del ooms[unsized.pop(thread)]
        context = read_message(message.text) if message.kind in ("allocator", MENTION) else _outside_allocator(message)
        context = replace(
            context,
            device=int(nccl[1]) if nccl else context.device,
            phase=read_phase(message.preceding),
            in_use=in_use,
            unavailable=unavailable | context.unavailable,
        )
        ooms[place] = LoggedOom(context, rank, line.is_warning and not nccl)
    return list(ooms.values())


def _outside_allocator(message: _Message) -> OomContext:
    wanted = _BYTES_WANTED.search(message.text, 0, 90)
    return OomContext(source=message.kind, requested_bytes=int(wanted[1].replace(",", "")) if wanted else None)
