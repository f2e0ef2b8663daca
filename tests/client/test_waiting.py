import asyncio

import pytest

from rankmem_client.waiting import at_most
from support.waiting import run_to_its_end


@pytest.mark.parametrize("turns", range(1, 6))
def test_a_cancellation_gets_through_in_any_turn_of_the_loop(turns):
    """An agent whose collector is down waits like this, and must still stop when it is told to."""

    async def keep_waiting():
        for _ in range(10):
            await at_most(60, asyncio.sleep(0))

    async def cancel():
        task = asyncio.create_task(keep_waiting())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert run_to_its_end(cancel())


def test_work_that_takes_too_long_is_cancelled():
    async def wait():
        work = asyncio.get_running_loop().create_future()
        await at_most(0, work)
        return work.cancelled()

    assert run_to_its_end(wait())
