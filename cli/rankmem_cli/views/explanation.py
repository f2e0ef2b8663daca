"""Shows an explanation, for a person or as JSON."""

import shutil
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict

import click

from rankmem_cli.readers.explanation import Explanation
from rankmem_cli.readers.oom_log import LoggedOom
from rankmem_cli.views.plain import printable
from rankmem_core.oom.causes import Cause
from rankmem_core.wording import count, size

_WIDEST = 120
_PROCESSES_SHOWN = 3
_OOM_SIZES = ("requested", "total", "free", "allocated", "reserved", "cap", "private_pools", "process", "unowned")
_OOM_KEYS = ("device", "source", "phase", *(f"{name}_bytes" for name in _OOM_SIZES))
_TECHNIQUES = {"sharded_optimizer": "ZeRO 1 or 2", "sharded_parameters": "ZeRO-3 or FSDP", "cpu_offload": "CPU offload"}


def as_text(explanation: Explanation) -> str:
    diagnosis = explanation.diagnosis
    has_cause = explanation.ooms or diagnosis.cause is not Cause.UNKNOWN
    headline = f"{diagnosis.cause}: {diagnosis.summary}" if has_cause else diagnosis.summary
    evidence = [*_circumstances(explanation), *diagnosis.evidence]
    if diagnosis.needed_bytes:
        evidence.append(f"It needed at least {size(diagnosis.needed_bytes)} more, for this request alone.")
    sections = [
        click.style(_wrapped(headline), bold=True),
        _section("Evidence", evidence),
        _section("GPUs", _gpus(explanation)),
        _section("Findings", (f"{finding.name}: {finding.summary}" for finding in explanation.findings)),
        _section("What to do", explanation.advice),
        _section("What the text cannot tell", diagnosis.unknowns),
        _section("Notes", explanation.notes),
    ]
    return "\n\n".join(filter(None, sections))


def as_json(explanation: Explanation) -> dict[str, object]:
    diagnosis = explanation.diagnosis
    return {
        "cause": diagnosis.cause,
        "summary": diagnosis.summary,
        "rank": explanation.diagnosed.rank if explanation.diagnosed else None,
        "evidence": diagnosis.evidence,
        "needed_bytes": diagnosis.needed_bytes,
        "advice": explanation.advice,
        "unknowns": diagnosis.unknowns,
        "notes": explanation.notes,
        "ooms": [_oom_json(oom) for oom in explanation.ooms],
        "gpus": [asdict(gpu) for gpu in explanation.gpus],
        "processes": [asdict(process) for process in explanation.processes],
        "findings": [{"name": one.name, "gpu": one.gpu, "summary": one.summary} for one in explanation.findings],
    }


def _oom_json(oom: LoggedOom) -> dict[str, object]:
    return {
        "rank": oom.rank,
        **{name: getattr(oom.context, name) for name in _OOM_KEYS},
        "others": [{"pid": other.pid, "used_bytes": other.used_bytes} for other in oom.context.others],
    }


def _circumstances(explanation: Explanation) -> Iterator[str]:
    oom = explanation.diagnosed
    if oom is None:
        return
    context = oom.context
    if oom.rank is not None or context.device is not None or context.phase:
        who = "The process" if oom.rank is None else f"Rank {oom.rank}"
        where = "" if context.device is None else f" on its GPU {context.device}"
        when = f", in the {context.phase} phase" if context.phase else ""
        yield f"{who} failed{where}{when}."
    if len(explanation.ooms) > 1:
        yield f"This is one of {count(len(explanation.ooms), 'OOM message')}; --json lists them."
    if context.in_use:
        names = (_TECHNIQUES.get(technique, technique.replace("_", " ")) for technique in sorted(context.in_use))
        yield f"The log shows these in use: {', '.join(names)}."


def _gpus(explanation: Explanation) -> Iterator[str]:
    gpus = {gpu.index: gpu for gpu in explanation.gpus}
    for index in dict.fromkeys([*gpus, *(process.gpu for process in explanation.processes)]):
        line = "GPU not named" if index is None else f"GPU {index}"
        if gpu := gpus.get(index):
            model = f" ({gpu.name})" if gpu.name else ""
            line += f"{model}: {_size(gpu.used_bytes)} of {_size(gpu.total_bytes)}"
        here = sorted(
            (one for one in explanation.processes if one.gpu == index), key=lambda one: -(one.used_bytes or 0)
        )
        for process in here[:_PROCESSES_SHOWN]:
            line += f"; PID {process.pid} {process.name or 'unnamed'} {_size(process.used_bytes)}"
        yield line + (f"; {len(here) - _PROCESSES_SHOWN} more" if len(here) > _PROCESSES_SHOWN else "")


def _size(size_bytes: int | None) -> str:
    return "N/A" if size_bytes is None else size(size_bytes)


def _section(title: str, items: Iterable[str]) -> str:
    lines = [_wrapped(item, "  - ") for item in items]
    return "\n".join([click.style(title, bold=True), *lines]) if lines else ""


def _wrapped(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        printable(text),
        max(min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST), 40),
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,  # settings stay whole, to be copied
        break_on_hyphens=False,
    )
