"""The agent's model, fed with observations."""

from hypothesis import given
from hypothesis import strategies as st

from rankmem_agent.model.node import NodeModel
from rankmem_proto.v1 import machine_pb2
from rankmem_proto.v1.machine_pb2 import Card, Cards, Holder
from rankmem_proto.v1.observation_pb2 import HostProcess, Observation, Peer, RankEvent
from rankmem_proto.v1.rank_pb2 import Allocator, Identity, RankMessage, Sample
from support.observed import CONTEXT, DRIVER, GIB, MIB, TOTAL


def joined(pid, job_id="job", uid=1000):
    message = RankMessage(identity=Identity(process_id="p", job_id=job_id))
    return RankEvent(process_id=str(pid), peer=Peer(pid=pid, uid=uid), message=message)


def sampled(pid, reserved_bytes, gpu=0, turnover_bytes=0):
    allocator = Allocator(
        gpu_uuid=str(gpu), allocated_bytes=GIB, reserved_bytes=reserved_bytes, reserved_turnover_bytes=turnover_bytes
    )
    return RankEvent(process_id=str(pid), message=RankMessage(sample=Sample(allocators=[allocator])))


def observed(seconds, before, held, after):
    """`held` has the bytes of each PID on each GPU."""
    gpus = [
        Card(
            uuid=f"GPU-{index}",
            index=index,
            total_bytes=TOTAL,
            driver_bytes=DRIVER,
            used_bytes=sum(holders.values()),
            free_bytes=TOTAL - DRIVER - sum(holders.values()),
            holders=[Holder(pid=pid, used_bytes=used) for pid, used in holders.items()],
        )
        for index, holders in enumerate(held)
    ]
    return Observation(
        monotonic_seconds=seconds,
        before_cards=before,
        cards=Cards(state=machine_pb2.NVML_STATE_OK, cards=gpus),
        after_cards=after,
        processes=[HostProcess(pid=pid, uid=1000) for holders in held for pid in holders],
    )


SIZES = st.integers(1024, 6000).map(lambda mib: mib * MIB)
RANKS = st.lists(
    st.fixed_dictionaries(
        {
            "job": st.sampled_from([(1000, "a"), (1000, "b"), (1001, "a")]),
            "card": st.integers(0, 2),
            "reserved": SIZES,
            "touched": st.sets(st.integers(0, 2)),
        }
    ),
    min_size=1,
    max_size=8,
)


@given(RANKS, st.dictionaries(st.integers(0, 2), SIZES))
def test_every_byte_of_a_gpu_has_one_owner(listed, foreign):
    ranks = dict(enumerate(listed, 100))
    held = [{999: foreign[gpu]} if gpu in foreign else {} for gpu in range(3)]
    for pid, rank in ranks.items():
        for gpu in rank["touched"]:
            held[gpu][pid] = CONTEXT
        held[rank["card"]][pid] = CONTEXT + rank["reserved"]
    hellos = [joined(pid, rank["job"][1], rank["job"][0]) for pid, rank in ranks.items()]
    samples = [sampled(pid, rank["reserved"], rank["card"]) for pid, rank in ranks.items()]

    report = NodeModel("node").report(observed(0, hellos + samples, held, samples))

    assert len(report.ranks) == len(ranks)
    for shown in report.ranks:
        rank, [own] = ranks[shown.pid], shown.cards
        gpu = report.cards.cards[rank["card"]]
        mates = [other for pid, other in ranks.items() if pid != shown.pid and other["job"] == rank["job"]]
        siblings = [other for other in mates if other["card"] == gpu.index]
        strays = [other for other in mates if other["card"] != gpu.index and gpu.index in other["touched"]]
        assert (own.gpu_uuid, own.non_torch_bytes) == (gpu.uuid, CONTEXT)
        assert own.sibling_bytes == sum(CONTEXT + other["reserved"] for other in siblings)
        assert own.stray_bytes == CONTEXT * len(strays)
        neighbours_bytes = own.sibling_bytes + own.stray_bytes + own.other_bytes
        assert DRIVER + own.capacity_bytes + own.non_torch_bytes + neighbours_bytes == TOTAL


@given(st.lists(st.tuples(SIZES, SIZES, SIZES), min_size=1, max_size=10))
def test_a_cache_that_moves_between_the_reads_changes_neither_capacity_nor_non_torch(cycles):
    """Reserved bytes at the first sample, at NVML's read and at the second sample: empty_cache() can come anywhere."""
    model, steady, turnover = NodeModel("node"), sampled(7, 30 * GIB), 0
    model.report(observed(0, [joined(7), steady], [{7: CONTEXT + 30 * GIB}], [steady]))
    for second, (before, during, after) in enumerate(cycles, 1):
        first = sampled(7, before, turnover_bytes=turnover)
        turnover += abs(during - before) + abs(after - during)
        last = sampled(7, after, turnover_bytes=turnover)

        [gpu] = model.report(observed(second, [first], [{7: CONTEXT + during}], [last])).ranks[0].cards

        assert (gpu.capacity_bytes, gpu.non_torch_bytes) == (TOTAL - DRIVER - CONTEXT, CONTEXT)


def test_a_neighbour_shows_even_while_the_cache_never_stands_still():
    model, steady = NodeModel("node"), sampled(7, 30 * GIB)
    model.report(observed(0, [joined(7), steady], [{7: CONTEXT + 30 * GIB}], [steady]))

    moving = observed(1, [steady], [{7: CONTEXT + 2 * GIB, 999: 20 * GIB}], [sampled(7, 9 * GIB)])
    [gpu] = model.report(moving).ranks[0].cards

    assert (gpu.capacity_bytes, gpu.other_bytes) == (TOTAL - DRIVER - CONTEXT - 20 * GIB, 20 * GIB)


def test_until_it_is_matched_with_nvml_non_torch_is_unknown_and_capacity_is_all_that_others_leave():
    moving = observed(0, [joined(7), sampled(7, 30 * GIB)], [{7: 2 * GIB, 9: GIB}], [sampled(7, 9 * GIB)])
    [gpu] = NodeModel("node").report(moving).ranks[0].cards
    assert gpu.capacity_bytes == TOTAL - DRIVER - GIB
    assert not gpu.HasField("non_torch_bytes")
