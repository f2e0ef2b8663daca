"""Real launchers. The environments of those that need more than torch are in test_identity.py."""

import pytest

from support.host import PROGRAMS, PYTHON, torchrun


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "steps"), [(False, [(0, 3), (1, 4)]), (True, [(0, 4), (1, 3)])])
def test_mp_spawn_is_one_job_without_its_parent_and_the_group_numbers_it(host, group, steps):
    result, jobs = host.watch(PYTHON, PROGRAMS / "launch_spawn.py", host.folder / "store" if group else "")

    assert result.returncode == 0, result.stderr
    assert [[(rank["rank"], rank["steps"]) for rank in job["ranks"]] for job in jobs] == [steps]


@pytest.mark.gpu
def test_a_torchrun_restart_is_the_same_job_with_the_same_ranks(host):
    result, jobs = host.watch(*torchrun(2), "--max-restarts=1", PROGRAMS / "launch_restart.py")

    assert result.returncode == 0, result.stderr
    assert {"attempt 0 of rank 1", "attempt 1 of rank 1"} <= set(result.stdout.splitlines())
    assert [(job["launcher"], job["world_size"]) for job in jobs] == [("torchrun", 2)]
    assert [rank["rank"] for rank in jobs[0]["ranks"]] == [0, 1]
