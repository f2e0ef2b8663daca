"""Waits that end by themselves."""

import asyncio
from collections.abc import Awaitable


async def at_most(seconds: float, work: Awaitable[object]) -> None:
    """Before Python 3.12, asyncio.wait_for loses a cancellation that comes as the work ends, and its caller goes on."""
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
