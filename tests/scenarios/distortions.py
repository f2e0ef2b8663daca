"""The same recording as it might have come out elsewhere."""

import random

from google.protobuf.message import Message

from rankmem_proto.v1.observation_pb2 import Observation


def _copies(observations):
    return [Observation.FromString(each.SerializeToString()) for each in observations]


def _change_fields(message, change):
    for field, value in message.ListFields():
        if field.message_type is not None and not field.message_type.GetOptions().map_entry:
            for inner in [value] if isinstance(value, Message) else value:
                _change_fields(inner, change)
        elif (changed := change(field.name, value)) is not None:
            setattr(message, field.name, changed)


def stretched(observations, times):
    origins = {"at": observations[0].at, "monotonic_seconds": observations[0].monotonic_seconds}
    copies = _copies(observations)
    for copy in copies:
        _change_fields(copy, lambda name, t: origins[name] + (t - origins[name]) * times if name in origins else None)
    return copies


def scaled(observations, times):
    copies = _copies(observations)
    for copy in copies:
        _change_fields(copy, lambda name, size: round(size * times) if name.endswith("_bytes") else None)
    return copies


def thinned(observations, share, seed):
    """Loses samples at random. Like the agent, it never loses a rank's arrival, OOM or exit."""

    def has_events(observation):
        events = (*observation.before_cards, *observation.after_cards)
        return not all(event.message.HasField("sample") for event in events)

    plain = [place for place, each in enumerate(observations) if not has_events(each)]
    lost = set(random.Random(seed).sample(plain, round(share * len(plain))))
    return [each for place, each in enumerate(observations) if place not in lost]
