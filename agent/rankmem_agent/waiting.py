"""Waits with a timeout that is no error."""

import asyncio
from collections.abc import Awaitable


async def at_most(seconds: float, work: Awaitable[object]) -> None:
    """Waits for `work`, and cancels it when the time is up.

    asyncio.wait_for will not do: before Python 3.12 it swallows a cancellation that comes just as the work ends.
    """
    task = asyncio.ensure_future(work)
    try:
        if (await asyncio.wait([task], timeout=seconds))[0]:
            task.result()
    finally:
        task.cancel()


async def set_within(event: asyncio.Event, seconds: float) -> None:
    """Waits for the event, and sets it when the time is up. Unlike `at_most` it costs no task, so cycles use it."""
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
