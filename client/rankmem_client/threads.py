"""For work that can block for long, such as a look-up of a name or a write to a disk that hangs."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


async def in_own_thread(
    work: Callable[[], Result], *, turns: asyncio.Semaphore | None = None, timeout_seconds: float | None = None
) -> Result:
    """Not in asyncio's pool, whose threads the process waits for at exit.

    A caller that gives up does not stop the thread, so its turn lasts until the work ends. That bounds the threads.
    """
    result = asyncio.ensure_future(_call(work, turns or asyncio.Semaphore()))
    try:  # before Python 3.12, asyncio.wait_for loses a cancellation that comes as the work ends
        if not (await asyncio.wait([result], timeout=timeout_seconds))[0]:
            raise asyncio.TimeoutError
        return result.result()
    finally:
        result.cancel()


async def _call(work: Callable[[], Result], turns: asyncio.Semaphore) -> Result:
    loop, outcome = asyncio.get_running_loop(), concurrent.futures.Future[Result]()

    def run() -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # the caller gave up
            try:
                try:
                    result = work()
                finally:
                    with contextlib.suppress(RuntimeError):  # the loop has closed
                        loop.call_soon_threadsafe(turns.release)
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(result)

    await turns.acquire()
    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
