"""Joins what all the files say into one diagnosis."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankmem_cli.readers.oom_log import LoggedOom, ParsedLog
from rankmem_cli.readers.oom_message import with_processes
from rankmem_cli.readers.reading import Reading
from rankmem_cli.readers.smi_sample import SmiSample, fullest
from rankmem_core.alerts.findings import Finding, GpuUse, ProcessUse, find
from rankmem_core.oom.causes import Cause
from rankmem_core.oom.context import OomContext
from rankmem_core.oom.diagnosis import Diagnosis, diagnose, find_rule
from rankmem_core.processes import OtherProcess
from rankmem_core.wording import count

_SAME_WITHIN = 0.05  # of the GPU


@dataclass(frozen=True)
class Explanation:
    diagnosis: Diagnosis
    diagnosed: LoggedOom | None
    ooms: list[LoggedOom]
    gpus: list[GpuUse]
    processes: list[ProcessUse]
    findings: list[Finding]
    notes: list[str]

    @property
    def advice(self) -> list[str]:
        # After an OOM, that a GPU is full is no news.
        findings = [finding for finding in self.findings if not (self.ooms and finding.name == "near_full")]
        return list(dict.fromkeys([*self.diagnosis.advice, *(finding.advice for finding in findings)]))


def explain_readings(readings: Sequence[Reading]) -> Explanation:
    logs = [reading.log for reading in readings]
    samples = [sample for reading in readings for sample in reading.samples]
    sample = fullest(samples)
    findings = find(sample.gpus, sample.processes)
    notes = list(dict.fromkeys(note for reading in readings for note in reading.notes))
    if (samples_seen := sum(bool(one.gpus) for one in samples) or len(samples)) > 1:
        notes.append(f"Of {samples_seen} nvidia-smi samples, the one with the most memory in use is shown.")
    ooms = [oom for log in logs for oom in log.ooms]
    if ooms:
        diagnosed, diagnosis = _diagnose_ooms(ooms, logs, sample)
    else:
        diagnosed, diagnosis = None, _diagnose_without_oom(logs, sample, findings)
    return Explanation(diagnosis, diagnosed, ooms, sample.gpus, sample.processes, findings, notes)


def _diagnose_ooms(ooms: list[LoggedOom], logs: list[ParsedLog], sample: SmiSample) -> tuple[LoggedOom, Diagnosis]:
    root_cause = next((log.root_cause_rank for log in logs if log.root_cause_rank is not None), None)
    causes = [find_rule(oom.context).cause for oom in ooms]

    def priority(place: int) -> tuple[bool, ...]:
        """The first failure that ended the job and has figures to go by."""
        oom = ooms[place]
        is_root_cause = root_cause is not None and oom.rank == root_cause
        return oom.is_warning, causes[place] == Cause.UNKNOWN, oom.context.total_bytes is None, not is_root_cause

    chosen = min(range(len(ooms)), key=priority)
    oom = ooms[chosen]
    if oom.is_warning and any(log.host_kill for log in logs):
        return oom, diagnose(OomContext(kill="oom_killer", in_use=oom.context.in_use))
    context = _with_sample(oom, sample)
    in_use = oom.context.in_use.union(*(log.in_use for log in logs))
    diagnosis = diagnose(replace(context, in_use=in_use))
    evidence, unknowns = list(diagnosis.evidence), list(diagnosis.unknowns)
    if context != oom.context:
        evidence.append("The processes come from nvidia-smi, whose figures for this GPU agree with the message's.")
    ranks = sorted({one.rank for one in ooms if one.rank is not None})
    if len(ranks) > 1:
        shown = ", ".join(map(str, ranks[:16])) + (", …" if len(ranks) > 16 else "")
        evidence.append(f"{len(ranks)} ranks ran out of memory: {shown}.")
    if root_cause is not None:
        evidence.append(f"torchrun saw rank {root_cause} fail first.")
    elif len(ranks) > 1:
        unknowns.append("Which rank failed first: lines are not always printed in the order of events.")
    for cause, number in Counter(causes).items():
        if cause not in (causes[chosen], Cause.UNKNOWN):
            evidence.append(f"{count(number, 'other message points', 'other messages point')} to {cause}.")
    if oom.is_warning:
        evidence.append("It was logged as a warning, so the job may have caught it and gone on.")
    if any(log.host_kill for log in logs) and diagnosis.cause != Cause.HOST_OOM:
        evidence.append("The host's OOM killer also ended a process.")
    return oom, replace(diagnosis, evidence=tuple(evidence), unknowns=tuple(unknowns))


def _with_sample(oom: LoggedOom, sample: SmiSample) -> OomContext:
    """Names the processes behind a message that names none, if nvidia-smi shows the GPU in the same state."""
    context = oom.context
    total, outside = context.total_bytes, context.outside_bytes
    if not total or outside is None or context.others or context.process_bytes is not None:
        return context
    # A job numbers its GPUs in its own way, so the figures have to agree as well.
    gpus = [gpu for gpu in sample.gpus if gpu.index == context.device or len(sample.gpus) == 1]
    if not gpus or abs((gpus[0].total_bytes or 0) - total) > _SAME_WITHIN * total:
        return context
    listed = [OtherProcess(one.pid, one.used_bytes) for one in sample.processes if one.gpu == gpus[0].index]
    listed_bytes = sum(process.used_bytes or 0 for process in listed)
    if not listed_bytes:
        return context
    while_running, afterwards = abs(listed_bytes - outside - (context.held_bytes or 0)), abs(listed_bytes - outside)
    if min(while_running, afterwards) > 2 * _SAME_WITHIN * total:
        return context
    return with_processes(context, listed) if while_running < afterwards else replace(context, others=tuple(listed))


def _diagnose_without_oom(logs: list[ParsedLog], sample: SmiSample, findings: list[Finding]) -> Diagnosis:
    for log in logs:
        if log.host_kill:
            return diagnose(OomContext(kill="oom_killer", in_use=log.in_use))
    if any(log.sigkill for log in logs):
        return diagnose(OomContext(kill="unexplained"))
    if attempts := sum(log.retries for log in logs):
        return Diagnosis(
            Cause.UNKNOWN,
            "No OOM was raised, but the GPU was under pressure.",
            evidence=(f"The allocator warned of {count(attempts, 'failed attempt')}; it retries after each.",),
            advice=("Retries slow the job, and often come before an OOM. A slightly smaller batch avoids them.",),
        )
    if not sample.gpus and not sample.processes:
        return Diagnosis(Cause.UNKNOWN, "Nothing to diagnose: no OOM message and no nvidia-smi output was found.")
    unknowns = ["How much of each GPU is live tensors and how much is cache, and how high use peaks between samples."]
    if sample.processes and not any(process.used_bytes for process in sample.processes):
        unknowns.append("What each process holds: Windows, WSL and some containers hide it.")
    if blank := [str(gpu.index) for gpu in sample.gpus if gpu.used_bytes is None or not gpu.total_bytes]:
        unknowns.append(f"How full GPU {', '.join(blank)} is: a figure is missing or unreadable.")
    summary = f"No OOM message. nvidia-smi shows {count(len(findings), 'finding') if findings else 'nothing amiss'}."
    if all(gpu.used_bytes is None for gpu in sample.gpus) and not sample.used_bytes:
        summary = "No OOM message, and nvidia-smi gives no figures for memory in use."
    return Diagnosis(Cause.UNKNOWN, summary, unknowns=tuple(unknowns))
