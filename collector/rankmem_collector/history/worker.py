"""A thread for calls that block."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class Worker:
    """Unlike an executor's, its thread is not waited for at exit, so a disk that hangs cannot hold the process."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    async def call(self, function: Callable[[], Result], timeout_seconds: float) -> Result:
        if self._thread.ident is None:
            self._thread.start()
        future: Future[Result] = Future()
        self._calls.put((function, future))
        result = asyncio.wrap_future(future)
        try:  # before Python 3.12, asyncio.wait_for loses a cancellation that comes as the call ends
            if not (await asyncio.wait([result], timeout=timeout_seconds))[0]:
                raise asyncio.TimeoutError
            return result.result()
        finally:
            result.cancel()

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
