"""One module for each question asked of a job. A rule returns what holds now; `hysteresis` decides what fires."""

from collections.abc import Iterator

from rankmem_core.alerts.hysteresis import Condition
from rankmem_core.alerts.rules.context import JobContext
from rankmem_core.alerts.rules.foreign_memory import foreign_process, stray_context
from rankmem_core.alerts.rules.idleness import gpu_unused, job_stalled
from rankmem_core.alerts.rules.imbalance import imbalances
from rankmem_core.alerts.rules.oom_risk import oom_risk

RULES = (oom_risk, imbalances, stray_context, foreign_process, gpu_unused, job_stalled)


def conditions(job: JobContext) -> Iterator[Condition]:
    for rule in RULES:
        yield from rule(job)
