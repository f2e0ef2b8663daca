"""Waits that end on time, even for a name server or a disk that hangs."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

Result = TypeVar("Result")


async def within(seconds: float | None, work: Awaitable[Result]) -> Result:
    """asyncio.wait_for, which before Python 3.12 swallows a cancellation that comes just as the work ends."""
    task = asyncio.ensure_future(work)
    try:
        if not (await asyncio.wait([task], timeout=seconds))[0]:
            raise asyncio.TimeoutError
        return task.result()
    finally:
        task.cancel()


async def at_most(seconds: float, work: Awaitable[object]) -> None:
    """`within`, where running out of time is no error."""
    with contextlib.suppress(asyncio.TimeoutError):
        await within(seconds, work)


async def set_within(event: asyncio.Event, seconds: float) -> None:
    """Waits for the event, and sets it when the time is up. Unlike `at_most` it costs no task."""
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()


async def in_own_thread(work: Callable[[], Result], turns: asyncio.Semaphore | None = None) -> Result:
    """Not in asyncio's pool, whose threads the process waits for at exit.

    A caller that gives up does not stop the thread, so its turn lasts until the work ends. That bounds the threads.
    """
    loop, outcome, turn = asyncio.get_running_loop(), concurrent.futures.Future[Result](), turns or asyncio.Semaphore()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    def release(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(turn.release)

    await turn.acquire()
    outcome.add_done_callback(release)  # first, so that the turn is free before the caller goes on
    outcome.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
