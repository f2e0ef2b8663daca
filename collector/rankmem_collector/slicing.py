"""Lets reports in during a long walk over the fleet."""

import asyncio
import time
from collections.abc import Iterable
from typing import TypeVar

SLICE_SECONDS = 0.005  # of work, before reports get a turn

Item = TypeVar("Item")


async def in_slices(items: Iterable[Item]) -> list[Item]:
    """The fleet may change between two of the `items`."""
    gathered, until = [], time.monotonic() + SLICE_SECONDS
    for item in items:
        gathered.append(item)
        if time.monotonic() > until:
            await asyncio.sleep(0)
            until = time.monotonic() + SLICE_SECONDS
    return gathered
