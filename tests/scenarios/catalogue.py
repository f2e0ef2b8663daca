"""The scenarios, and where their recordings are."""

import json
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
JOBS = TESTS / "jobs"
SCENARIOS = {scenario["name"]: scenario for scenario in json.loads((JOBS / "scenarios.json").read_text())}
IN_THE_DEMO = ("healthy_full", "leak", "pipeline")


def recording_of(name):
    folder = TESTS.parent / "cli/rankmem_cli/recordings" if name in IN_THE_DEMO else TESTS / "scenarios/recordings"
    return folder / f"{name}.jsonl.gz"
