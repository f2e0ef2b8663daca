"""Do the probe's hooks work in the ranks that are connected to the agent now?"""

from rankmem_cli.doctor.finding import Finding
from rankmem_core.report.hook_faults import HookFault
from rankmem_core.wording import count
from rankmem_proto.v1.control_pb2 import AgentStatus, JobFault

_REPORT = "Upgrade rankmem; if that does not help, report it with this line and torch's version."
_FIXES = {"stripped": "Look for code in the job that clears or replaces torch's hooks."}


def check(status: AgentStatus | None) -> list[Finding]:
    if status is None:
        return [Finding("hooks", "skipped", "no agent to ask")]
    if not status.HasField("probes"):
        return [Finding("hooks", "skipped", "the agent is too old to tell, or cannot identify this user")]
    probes = status.probes
    if not probes.faults:
        none = f"no fault in {count(probes.ranks, 'connected rank')}"
        return [Finding("hooks", "ok", none if probes.ranks else "no rank of this user is connected")]
    findings = list(map(_finding, probes.faults))
    if more := probes.unlisted_faults:
        findings.append(Finding("hooks", "warning", f"and {count(more, 'more fault')}", "See `rankmem report JOB`."))
    return findings


def fix_for(fault: HookFault) -> str:
    return _FIXES.get(fault.kind, _REPORT)


def _finding(found: JobFault) -> Finding:
    fault = HookFault(found.fault.hook, found.fault.kind, found.fault.count, found.fault.detail)
    return Finding("hooks", "warning", f"job {found.job_id}: {fault.describe(found.ranks)}", fix_for(fault))
