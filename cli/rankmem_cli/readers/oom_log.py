"""Finds every OOM in a log, and the other signs of memory trouble."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rankmem_cli.readers.job_setup import read_phase, read_techniques
from rankmem_cli.readers.lines import Line
from rankmem_cli.readers.oom_message import read_device, read_figures, unavailable_techniques
from rankmem_core.oom.context import OomContext

_LONGEST_MESSAGE = 3000
_LONGEST_TRACEBACK = 20_000

_NOT_KEPT = re.compile(r"""[^!-~]+|["'`*]""")
_START = re.compile(
    r"(?P<allocator>outofmemory[.:]?(?:triedtoallocate|allocationwaspreemptively)"
    r"|triedtoallocate[\d.,]{1,24}(?:bytes|[kmgt]i?b)[.(]gpu|triedtoallocatemorethan1eb"
    r"|allocationondevice\d{1,3}wouldexceed|outofmemoryerror:allocationondevice)"
    r"|(?P<host>defaultcpuallocator:(?:cantallocate|notenough)memory|failedtocudahostalloc)"
    r"|(?P<NCCL>cudafailure2?outofmemory|failedtocuda[cm]alloc)"
    r"|(?P<cuBLAS>cublas_status_alloc_failed)|(?P<cuDNN>cudnn_status_alloc_failed)"
    r"|(?P<cuSOLVER>cusolver_status_alloc_failed)|(?P<cuSPARSE>cusparse_status_alloc_failed)"
    r"|(?P<cuFFT>cufft_alloc_failed)"
    r"|(?P<CUDA>cuda(?:driver|runtime)?error(?:\(2\))?:outofmemory|cuda_error_out_of_memory|cuda\]:outofmemory)"
    r"|(?P<HIP>hiperror:outofmemory|hiperroroutofmemory(?!inhttp))"
    # The last of these is torch failing to word its message, on MIG and Jetson.
    r"|(?P<mention>cudaoutofmemory(?![.:]?(?:triedtoallocate|allocationwas))|hipoutofmemory(?![.:]?triedtoallocate)"
    r"|nvml_success==rinternalassertfailed(?=.{0,200}cudacachingallocator))"
)
_END = re.compile(r"butunallocated|intotalbypytorch|bcached\)")
_EXCEPTION_NAME = re.compile(r"(?:(?:torch\.(?:cuda\.)?)?outofmemory|runtime)error:(?:cuda|hip)?$")
_BYTES_WANTED = re.compile(r"(?:alloc|allocasync|allocate)(\d{1,20})bytes")
_NCCL_SPEAKER = re.compile(r":\d{1,8}:\d{1,8} \[(\d{1,3})\] ")
_RANK_IN_LINE = re.compile(r"(?i)\[rank ?(\d{1,6})\]")
_SUMMARY_RANK = re.compile(r"rank {0,9}: (\d{1,6}) \(local_rank")
_FAILED_ATTEMPT = re.compile(r"failedwithoomondevice")
_HOST_KILL = re.compile(
    r"detected\d{1,6}oom[_-]kill|oomkilled(?!:false)|invokedoom-killer|oom-kill:|outofmemory:kill(?:ed)?process"
    r"|task\d{1,6}:outofmemory|noderunninglowonmemory|killedbythecgroupout-of-memory|killedbytheoomkiller"
)
_SIGKILL = re.compile(
    r"(?:exit|return) ?(?:code|status)[ :=]{1,9}(?:-9|137)\b|[Ss]ignals?[ .:]{1,2}(?:9\b|SIGKILL|Killed)"
    r"|^Killed$|\d {1,3}Killed\b|: Killed$"
)


@dataclass(frozen=True)
class OomEvent:
    context: OomContext
    rank: int | None = None
    is_warning: bool = False  # the job logged it and may have gone on


@dataclass(frozen=True)
class OomLog:
    events: list[OomEvent]
    setup: OomContext
    root_cause_rank: int | None  # the failure that torchrun saw first
    failed_attempts: int  # the allocator's warnings, after which it frees its cache and tries again
    host_kill: bool
    sigkill: bool


class _Voice:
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


def read_oom_log(lines: Sequence[Line]) -> OomLog:
    voices = _voices(lines)
    everything = "\n".join(voice.text for voice in voices)
    setup = OomContext(in_use=read_techniques(everything))
    if "expandable_segmentsnotsupported" in everything:
        setup = OomContext(
            in_use=setup.in_use - {"expandable_segments"}, unavailable=frozenset({"expandable_segments"})
        )
    messages = sorted((message for voice in voices for message in _messages(voice)), key=lambda one: one.line_number)
    # A mention with no figures is a title or an echo when the message itself is there too.
    messages = [one for one in messages if one.kind != "mention"] or [one for one in messages if _is_error(one, lines)]
    summary_ranks, root_cause_rank = _torchrun_summary(lines)
    return OomLog(
        events=list(_events(messages, lines, summary_ranks, setup)),
        setup=setup,
        root_cause_rank=root_cause_rank,
        failed_attempts=len(_FAILED_ATTEMPT.findall(everything)),
        host_kill=bool(_HOST_KILL.search(everything)),
        sigkill=any(_SIGKILL.search(line.text) for line in lines),
    )


def _voices(lines: Sequence[Line]) -> list[_Voice]:
    numbers, speaker = defaultdict(list), ""
    for number, line in enumerate(lines):
        speaker = line.speaker or speaker  # a terminal wraps a line without repeating its prefix
        numbers[speaker].append(number)
    return [_Voice(lines, own) for own in numbers.values()]


def _messages(voice: _Voice) -> Iterator[_Message]:
    starts = list(_START.finditer(voice.text))
    previous = 0
    for match, following in zip(starts, [*starts[1:], None], strict=False):
        start = match.start()
        end = min(start + _LONGEST_MESSAGE, following.start() if following else len(voice.text))
        if last_clause := _END.search(voice.text, start, end):
            end = last_clause.end()
        preceding = voice.text[max(previous, start - _LONGEST_TRACEBACK) : start]
        # The rank's prefix is on the line where the exception's name begins.
        named = _EXCEPTION_NAME.search(preceding[-40:])
        line_number = voice.line_number(start - (len(named[0]) if named else 0))
        yield _Message(line_number, match.lastgroup or "", voice.text[start:end], preceding)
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


def _events(
    messages: list[_Message], lines: Sequence[Line], summary_ranks: dict[int, int], setup: OomContext
) -> Iterator[OomEvent]:
    events: list[OomEvent | None] = []
    unsized: dict[str, int] = {}  # NCCL reports a failure in two lines, and the second has the size
    for message in messages:
        line = lines[message.line_number]
        rank = summary_ranks.get(message.line_number, line.rank)
        if rank is None and (named := _RANK_IN_LINE.search(line.text, 0, 200)):
            rank = int(named[1])
        nccl = _NCCL_SPEAKER.search(line.text, 0, 1000)
        thread = line.speaker + (nccl[0] if nccl else "")
        if message.text.startswith("cudafailure"):
            unsized[thread] = len(events)
        elif message.text.startswith("failedtocuda") and thread in unsized:
            events[unsized.pop(thread)] = None
        context = replace(
            _figures(message),
            device=int(nccl[1]) if nccl else read_device(message.text),
            phase=read_phase(message.preceding),
            in_use=setup.in_use,
            unavailable=setup.unavailable | unavailable_techniques(message.text),
        )
        events.append(OomEvent(context, rank, line.is_warning and not nccl))
    return filter(None, events)


def _figures(message: _Message) -> OomContext:
    if message.kind in ("allocator", "mention"):
        return read_figures(message.text)
    wanted = _BYTES_WANTED.search(message.text, 0, 90)
    return OomContext(source=message.kind, requested_bytes=int(wanted[1]) if wanted else None)
