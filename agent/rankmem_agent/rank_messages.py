"""What the agent accepts from a rank. Any user can reach the socket, so nothing is taken on trust."""

import math

from rankmem_proto.v1.rank_pb2 import RankMessage

TEXT_LIMIT = 200
CARD_LIMIT = 64
AXES = ("pp", "tp", "dp", "cp", "ep")


class RefusedError(Exception):
    """The message ends its stream; the text says why."""


def check(message: RankMessage, *, first: bool) -> None:
    kind = message.WhichOneof("kind")
    if first and kind != "identity":
        raise RefusedError("the first message must be an Identity")
    if kind == "identity":
        identity = message.identity
        if not identity.process_id or not identity.job_id:
            raise RefusedError("an Identity needs a process_id and a job_id")
        _check_texts({field.name: value for field, value in identity.ListFields() if isinstance(value, str)})
        known = [coordinate for coordinate in identity.coordinates if coordinate.axis in AXES][: len(AXES)]
        del identity.coordinates[:]
        identity.coordinates.extend(known)
    elif kind == "sample":
        devices = [allocator.device for allocator in message.sample.allocators]
        if len(set(devices)) < len(devices) or max(devices, default=0) >= CARD_LIMIT:
            raise RefusedError(f"a Sample has one Allocator for each device, numbered below {CARD_LIMIT}")
        for allocator in message.sample.allocators:
            _check_texts({"gpu_uuid": allocator.gpu_uuid})
    elif kind == "oom":
        if not message.oom.id or not (math.isfinite(message.oom.at) and 0 <= message.oom.at < 1e11):
            raise RefusedError("an Oom needs an id and a time in Unix seconds")
        _check_texts({"id": message.oom.id})


def _check_texts(texts: dict[str, str]) -> None:
    for name, text in texts.items():
        if len(text) > TEXT_LIMIT:
            raise RefusedError(f"{name} is longer than {TEXT_LIMIT} characters")
