"""DeepSpeed's steps are counted in test_topology.py, which imports it anyway."""

import json

from support.host import PROGRAMS, PYTHON


def test_five_steps_count_as_five_in_every_style_of_training(bare_host):
    result, jobs = bare_host.watch(PYTHON, PROGRAMS / "topology_steps.py")

    assert result.returncode == 0, result.stderr
    counts = json.loads(result.stdout)
    assert len(counts) == 15
    assert counts == dict.fromkeys(counts, 5)
    assert jobs[0]["ranks"][0]["steps"] > sum(counts.values())  # with the warm-ups
