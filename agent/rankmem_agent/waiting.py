"""Waits that end by themselves."""

import asyncio
import contextlib
from collections.abc import Awaitable


async def at_most(seconds: float, work: Awaitable[object]) -> None:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(work, seconds)


async def set_within(event: asyncio.Event, seconds: float) -> None:
    """Waits for the event, and sets it when the time is up. Unlike `at_most` it costs no task, so cycles use it."""
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
