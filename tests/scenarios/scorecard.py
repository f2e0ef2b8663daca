"""Scores rankmem on the recordings. `make scorecard` writes the result to docs/accuracy.md and results.md."""

import sys
from dataclasses import dataclass

from scenarios.catalogue import SCENARIOS, TESTS
from scenarios.replay import observations_of, replay

LEAD_SECONDS = 10
ETA_TOLERANCE = 0.2
ETA_LAST_SECONDS = 5  # nearer the end than this, one sample is itself more than the tolerance
PAGE, RESULTS = TESTS.parent / "docs/accuracy.md", TESTS / "scenarios/results.md"
MARK = "<!-- scores -->\n"  # before and after the page's table
RESULTS_HEADING = """# Each scenario's result

`make scorecard` writes this from recordings made on simulated GPUs; [accuracy](../../docs/accuracy.md) has the method.
A *sudden* job fails with no trend. One *between* is neither healthy nor foreseeable, and is not scored. *Lead* is the
time from the first `warning` or `critical` to the OOM.
"""


@dataclass
class Score:
    name: str
    kind: str  # healthy, foreseeable, sudden or between
    alerts: list[dict]
    missing: list[str]
    oom: dict | None
    blamed_right: bool
    lead_seconds: float | None  # of the first loud OomRisk, if it has the right rank and cause
    eta_error: float | None  # the worst from half-way on, for steady leaks

    @property
    def loud(self):
        return [alert for alert in self.alerts if alert["severity"] != "info"]

    @property
    def warned_in_time(self):
        return (self.lead_seconds or 0) >= LEAD_SECONDS


def kind_of(scenario):
    if scenario["oom"]:
        return "foreseeable" if scenario["oom"]["foreseeable"] else "sudden"
    return "healthy" if scenario["healthy"] else "between"


def score(name, observations=None, folder=None):
    scenario, played = SCENARIOS[name], replay(observations or observations_of(name), name, folder)
    alerts, wanted = played.job["alerts"], scenario["oom"]
    oom = next((oom for oom in played.job["ooms"] if oom["fatal"]), None)

    def is_right(event):
        return bool(wanted and event) and event["rank"] in wanted["ranks"] and event["cause"] in wanted["causes"]

    warning = next((alert for alert in alerts if alert["name"] == "OomRisk" and alert["severity"] != "info"), None)
    lead_seconds = oom["at"] - warning["fired_at"] if oom and is_right(warning) else None
    missing = [
        each["name"]
        for each in scenario["alerts"]
        if not any(alert["name"] == each["name"] and each["rank"] in (None, alert["rank"]) for alert in alerts)
    ]
    eta_error = _eta_error(played, oom) if oom and wanted and wanted.get("steady") else None
    return Score(name, kind_of(scenario), alerts, missing, oom, is_right(oom), lead_seconds, eta_error)


def _eta_error(played, oom):
    """A sample with no ETA counts as wholly wrong."""
    half_way = (played.trend_began_at.get(oom["rank"], played.job["started_at"]) + oom["at"]) / 2
    errors = [
        1.0 if eta is None else eta / (oom["at"] - at) - 1
        for at, rank, eta in played.etas
        if rank == oom["rank"] and half_way <= at <= oom["at"] - ETA_LAST_SECONDS
    ]
    return max(errors, key=abs, default=1.0)


def totals(scores):
    """For each measure, which of the scenarios that it applies to meet it."""
    return {
        "Healthy jobs with no warning or critical": {s.name: not s.loud for s in scores if s.kind == "healthy"},
        "Foreseeable OOMs warned 10 s ahead, with the right rank and cause": {
            s.name: s.warned_in_time for s in scores if s.kind == "foreseeable"
        },
        "Steady leaks whose ETA stays within 20% from half-way on": {
            s.name: abs(s.eta_error) <= ETA_TOLERANCE for s in scores if s.eta_error is not None
        },
        "OOMs whose post-mortem has the right rank and cause": {
            s.name: s.blamed_right for s in scores if SCENARIOS[s.name]["oom"]
        },
        "Jobs that raise the other alerts that they should": {
            s.name: not s.missing for s in scores if SCENARIOS[s.name]["alerts"]
        },
    }


def _row(each):
    before_the_end = dict.fromkeys(f"{a['name']} {a['severity']}" for a in each.alerts if a["name"] != "OutOfMemory")
    lead = "" if each.lead_seconds is None else f"{each.lead_seconds:.1f} s"
    eta = "" if each.eta_error is None else f"{each.eta_error:+.0%}"
    oom = f"rank {each.oom['rank']}, {each.oom['cause']}" if each.oom else ""
    return f"| {each.name} | {each.kind} | {', '.join(before_the_end)} | {lead} | {eta} | {oom} |"


def pages(scores):
    """The text of each file that holds scores."""
    lines = ["| Measure | Met | Missed by |", "| --- | --- | --- |"]
    for measure, met in totals(scores).items():
        missed = ", ".join(name for name, is_met in met.items() if not is_met)
        lines.append(f"| {measure} | {sum(met.values())} of {len(met)} | {missed} |")
    before, _, after = PAGE.read_text().split(MARK)
    results = [RESULTS_HEADING, "| Scenario | Kind | Alerts | Lead | Worst ETA error | OOM |", "| --- " * 6 + "|"]
    results += map(_row, sorted(scores, key=lambda each: (each.kind, each.name)))
    return {PAGE: MARK.join([before, "\n".join(["", *lines, "", ""]), after]), RESULTS: "\n".join([*results, ""])}


if __name__ == "__main__":
    for path, text in pages([score(name) for name in SCENARIOS]).items():
        path.write_text(text)
    sys.stdout.write(PAGE.read_text().split(MARK)[1])
