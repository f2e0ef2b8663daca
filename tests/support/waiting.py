"""Waits whose limits are generous, since they are only there to end a test that has failed."""

import asyncio
import time


def wait_for(condition, what, seconds=90):
    """Returns the first true value."""
    deadline, gap_seconds = time.monotonic() + seconds, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(gap_seconds)
        gap_seconds = min(1.2 * gap_seconds, 0.25)  # a look can cost a process or a scrape
    return value


def run_to_its_end(coroutine, seconds=120):
    """As asyncio.run, but one that hangs fails with the place where each task waits."""

    async def watched():
        task = asyncio.create_task(coroutine)
        await asyncio.wait([task], timeout=seconds)
        assert task.done(), "\n".join(["gave up waiting for:", *sorted(map(_trail, asyncio.all_tasks()))])
        return task.result()

    return asyncio.run(watched())


def _trail(task):
    places, awaited = [], task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        places.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
        awaited = awaited.cr_await
    return " > ".join(places)
