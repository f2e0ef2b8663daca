"""The probe's own encoding, against the real protobuf runtime."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from rankmem import _recovery, _wire
from rankmem._allocator import Window
from rankmem._counters import Reading
from rankmem._identity import Place
from rankmem_agent.ranks.messages import check
from rankmem_proto.v1 import rank_pb2 as pb

SIZE = st.integers(0, 2**64 - 1) | st.sampled_from([0, 127, 128, 2**32, 2**63])
SMALL = st.integers(0, 2**32 - 1)
TEXT = st.text(max_size=200)
READING = st.builds(Reading, st.integers(0, 63), SIZE, SIZE, SIZE, *[st.none() | SIZE] * 7)
STATES = {
    _recovery.PENDING: {},
    _recovery.HANDLED: {"recovery": pb.RECOVERY_HANDLED},
    _recovery.WENT_ON: {"recovery": pb.RECOVERY_WENT_ON},
    _recovery.PASSED_ON: {"recovery": pb.RECOVERY_PASSED_ON},
    _recovery.FATAL: {"escaped": True},
}
NEWER_FIELDS = b"\xf8\x07\x96\x01" + b"\xf9\x07" + bytes(8) + b"\xfa\x07\x02hi" + b"\xfd\x07" + bytes(4)


def parsed(data):
    return pb.RankMessage.FromString(data)


def level(reading, model_bytes):
    return pb.Level(
        allocated_bytes=reading.allocated_bytes, stranded_bytes=reading.stranded_bytes, model_bytes=model_bytes
    )


@given(
    st.builds(Place, job_id=TEXT, launcher=TEXT, rank=st.none() | SMALL, world_size=st.none() | SMALL),
    st.dictionaries(st.sampled_from(["pp", "tp", "dp"]), st.tuples(SMALL, SMALL)),
    st.fixed_dictionaries(
        dict.fromkeys(("run_id", "program", "account", "namespace", "visible_devices"), TEXT)
        | {"cards_hidden": st.booleans()}
    ),
)
def test_identity(place, axes, rest):
    coordinates = [pb.Coordinate(axis=axis, index=at, size=size) for axis, (at, size) in sorted(axes.items())]
    expected = pb.Identity(process_id="p", coordinates=coordinates, **place._asdict(), **rest)
    assert parsed(_wire.identity("p", place, axes, **rest)) == pb.RankMessage(identity=expected)


@given(st.text(st.characters(), min_size=1), st.integers(1, 300))
def test_any_text_from_the_environment_makes_an_identity_that_the_agent_accepts(text, repeats):
    text = (text + "\udcff") * repeats  # how Python holds a byte that is not UTF-8
    names = dict.fromkeys(("run_id", "program", "account", "namespace"), text)
    message = parsed(_wire.identity("p", Place(text, text, 0, 1), {}, cards_hidden=False, **names))
    check(message, first=True)
    assert message.identity.job_id == text[:200].encode(errors="replace").decode()


@given(
    SIZE,
    READING,
    TEXT,
    SIZE,
    st.tuples(*[st.none() | SIZE] * 5),
    st.tuples(st.booleans(), st.booleans()),
    st.lists(st.tuples(TEXT, TEXT, SIZE, TEXT), max_size=3),
)
def test_sample(steps, reading, uuid, total_bytes, sizes, flags, faults):
    cap_bytes, model_bytes, weights_bytes, pool_bytes, replays = sizes
    window = Window(reading)
    window.add(reading)
    window.end_step(reading, model_bytes)
    window.weights_bytes, window.graph_pool_bytes = weights_bytes, pool_bytes
    window.in_same_pass, window.after_trial = flags
    allocators = SimpleNamespace(
        windows={reading.device: window},
        uuids={reading.device: uuid},
        totals_bytes={reading.device: total_bytes},
        cap_bytes=lambda device: cap_bytes,
    )
    figures = {name: value for name, value in reading._asdict().items() if name not in ("peak_bytes", "stranded_bytes")}
    expected = pb.Allocator(
        gpu_uuid=uuid,
        device_total_bytes=total_bytes,
        cap_bytes=cap_bytes,
        peak_allocated_bytes=reading.peak_bytes,
        new_peak_bytes=reading.peak_bytes,
        high_bytes=reading.allocated_bytes,
        low=level(reading, weights_bytes),
        step_end=level(reading, model_bytes),
        graph_pool_bytes=pool_bytes,
        in_same_pass=flags[0],
        after_trial=flags[1],
        **figures,
    )
    listed = [pb.HookFault(hook=hook, kind=kind, count=count, detail=detail) for hook, kind, count, detail in faults]
    assert parsed(_wire.sample(steps, allocators, None, replays, faults)).sample == pb.Sample(
        steps=steps, allocators=[expected], graph_replays=replays, hook_faults=listed
    )


@given(
    READING,
    st.fixed_dictionaries(
        {"id": TEXT, "at": st.floats(0, 1e11), "steps": SIZE, "unlisted": SIZE, "only_if_full": st.booleans()}
        | {"requested_bytes": SIZE, "free_bytes": SIZE, "total_bytes": SIZE, "cap_bytes": st.none() | SIZE}
    ),
    st.sampled_from(sorted(STATES)),
    SIZE,
)
def test_oom(reading, fields, state, ack_id):
    read = {name: getattr(reading, name) for name in ("device", "allocated_bytes", "reserved_bytes", "stranded_bytes")}
    data = _wire.with_ack_id(
        _wire.oom(_wire.Oom(reading=reading, device=reading.device, state=state, **fields)), ack_id
    )
    assert parsed(data) == pb.RankMessage(oom=pb.Oom(**fields, **read, **STATES[state]), ack_id=ack_id)


@given(st.none() | st.integers(0, 255))
def test_goodbye(status):
    assert parsed(_wire.goodbye(status)) == pb.RankMessage(goodbye=pb.Goodbye(exit_status=status))


@given(SIZE, TEXT, st.sampled_from([b"", NEWER_FIELDS]))
def test_polls_acknowledgements_and_refusals_are_read_past_fields_of_a_newer_agent(ack_id, reason, extra):
    def read(**kind):
        message = _wire.agent_message(extra + pb.AgentMessage(**kind).SerializeToString() + extra)
        return message.poll, message.ack_id, message.refused

    assert read(poll=pb.Poll()) == (True, None, False)
    assert read(ack_id=ack_id) == (False, ack_id, False)
    assert read(refusal=reason) == (False, None, True)
