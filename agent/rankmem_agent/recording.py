"""Recordings: an agent's observations, as gzipped JSON lines. They hold no analysis, so a replay redoes it."""

import asyncio
import copy
import gzip
import json
import math
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from google.protobuf import json_format

from rankmem_proto.v1.observation_pb2 import Observation


def write(path: Path, observations: Sequence[Observation]) -> None:
    documents = (json_format.MessageToDict(each, preserving_proto_field_name=True) for each in observations)
    text = "".join(json.dumps(document, separators=(",", ":")) + "\n" for document in documents)
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def read(path: Path) -> list[Observation]:
    observations = [json_format.Parse(line, Observation()) for line in gzip.decompress(path.read_bytes()).splitlines()]
    seconds = [each.monotonic_seconds for each in observations]
    if seconds != sorted(seconds) or not all(map(math.isfinite, [*seconds, *(each.at for each in observations)])):
        raise ValueError("its times are not numbers in order")
    return observations


async def play(observations: Sequence[Observation], *, real_time: bool) -> AsyncIterator[Observation]:
    """Yields copies with their clocks moved: to start now in real time, and otherwise to end now."""
    anchor = observations[0 if real_time else -1]
    wall_shift, monotonic_shift = time.time() - anchor.at, time.monotonic() - anchor.monotonic_seconds
    for recorded in observations:
        observation = copy.deepcopy(recorded)
        observation.at += wall_shift
        observation.monotonic_seconds += monotonic_shift
        for event in (*observation.before_cards, *observation.after_cards):
            if event.message.HasField("oom"):
                event.message.oom.at += wall_shift
        await asyncio.sleep(max(0, observation.monotonic_seconds - time.monotonic()))
        yield observation
