import asyncio
import os
import subprocess

import pytest

from rankmem_agent.ranks.exits import exit_of


@pytest.mark.parametrize(("ending", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -9 $$", -9)])
def test_it_tells_the_status_of_a_process_whose_parent_has_not_yet_collected_it(ending, status):
    """torchrun looks at its workers only now and then."""
    with subprocess.Popen(["sh", "-c", ending]) as process:
        assert asyncio.run(exit_of(process.pid)) == status


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can play another user")
def test_the_zero_that_another_users_failure_reads_as_is_not_believed():
    async def as_another_user(pid):
        os.seteuid(60001)
        try:
            return await exit_of(pid)
        finally:
            os.seteuid(0)

    with subprocess.Popen(["false"]) as process:
        assert asyncio.run(as_another_user(process.pid)) is None


def test_the_status_of_a_process_that_has_gone_is_unknown():
    with subprocess.Popen(["true"]) as process:
        process.wait()
    assert asyncio.run(exit_of(process.pid)) is None
