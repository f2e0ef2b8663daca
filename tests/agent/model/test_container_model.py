"""The agent's model inside a container, under each way in which drivers list processes there."""

from hypothesis import given
from hypothesis import strategies as st

from rankmem_proto.v1 import machine_pb2
from rankmem_proto.v1.observation_pb2 import HostProcess
from support.observed import CONTEXT, DRIVER, GIB, MIB, TOTAL, PaperNode

ALL = [0, 1, 2, 3]


def with_host_pids(offset=1846000, **how):
    return PaperNode(lambda pid, size_bytes: (pid + offset, size_bytes), in_container=True, **how)


def rank_gpus(report):
    return {rank.pid: sorted(rank.cards, key=lambda gpu: gpu.gpu_uuid) for rank in report.ranks if not rank.unprobed}


RANKS = st.lists(
    st.fixed_dictionaries(
        {
            "visible": st.permutations(ALL),
            "device": st.integers(0, 3),
            "mib": st.sampled_from([2, 1000, 1000, 1300, 5000]),
            "libraries_mib": st.sampled_from([0, 0, 2048]),
            "touched": st.sets(st.integers(0, 3)),
        }
    ),
    min_size=1,
    max_size=6,
)
STRANGERS = st.dictionaries(st.integers(0, 3), st.sampled_from([300, 1200, 1400, 20000]))


@given(RANKS, STRANGERS, st.booleans(), st.booleans(), st.sampled_from([1, 2, -1, 90, 1846000]))
def test_with_the_hosts_pids_every_figure_is_as_it_is_on_the_host(specs, strangers, came_first, uuids, offset):
    """Small offsets give ranks the PIDs of other ranks and of strangers."""

    def play(node):
        for gpu, mib in strangers.items():
            node.start(100 + gpu).outside_torch[gpu] = mib * MIB
        if came_first:
            node.report()
        ranks = [
            (node.start(10 + at, spec["visible"]), spec["visible"][spec["device"]]) for at, spec in enumerate(specs)
        ]
        for (rank, gpu), spec in zip(ranks, specs, strict=True):
            rank.outside_torch = dict.fromkeys(spec["touched"], CONTEXT) | {gpu: CONTEXT + spec["libraries_mib"] * MIB}
            rank.reserve(gpu, spec["mib"] * MIB)
        node.report()
        for at, (rank, gpu) in enumerate(ranks, 1):
            rank.reserve(gpu, at * 20 * MIB)
        shown = rank_gpus(node.report())
        for [gpu] in shown.values():
            gpu.allocator.ClearField("gpu_uuid")
        return shown

    assert play(with_host_pids(offset, uuids=uuids)) == play(PaperNode())


@given(st.permutations(ALL), st.booleans(), st.booleans())
def test_equal_ranks_that_never_move_are_each_on_their_own_gpu(order, one_each, lists):
    node = with_host_pids(uuids=False) if lists else PaperNode(lambda *_: None, in_container=True, uuids=False)
    for at, gpu in enumerate(order):
        node.start(10 + at, [gpu] if one_each else order).reserve(gpu, GIB)
    shown = [(gpu.gpu_index, gpu.capacity_bytes, gpu.other_bytes) for [gpu] in rank_gpus(node.report()).values()]
    assert shown == [(gpu, TOTAL - DRIVER - CONTEXT, 0) for gpu in order]


def test_ranks_that_have_only_contexts_so_far_are_no_strangers():
    node = with_host_pids()
    node.start(10, ALL).reserve(0, GIB)
    for pid in (11, 12, 13):
        node.start(pid, ALL).outside_torch[0] = CONTEXT
    [gpu] = rank_gpus(node.report())[10]
    assert (gpu.other_bytes, gpu.stray_bytes + gpu.sibling_bytes) == (0, 3 * CONTEXT)


def test_a_host_pid_is_not_taken_for_the_process_that_has_that_number_here():
    node = with_host_pids(offset=-90)
    node.start(100).outside_torch[0] = 20 * GIB
    node.bystanders = [HostProcess(pid=10, command="sshd", without_driver=True)]
    report = [node.report() for _ in range(10)][-1]
    [holder] = report.cards.cards[0].holders
    assert (holder.foreign_pid, holder.command, holder.role) == (True, "", machine_pb2.ROLE_OTHER)
    assert not report.ranks


def test_a_rank_keeps_its_pid_when_its_library_outgrows_a_stranger_or_its_pages_are_unmapped():
    node = with_host_pids()
    rank = node.start(10, ALL)
    rank.reserve(0, 10 * GIB)
    node.start(100).outside_torch[0] = 12 * GIB
    for outside_torch in (CONTEXT, 5 * GIB, -5 * GIB):
        rank.outside_torch[0] = outside_torch
        [gpu] = rank_gpus(node.report())[10]
        assert (gpu.process_bytes, gpu.other_bytes) == (rank.holds(0), 12 * GIB)


def test_with_its_own_pids_what_the_list_leaves_out_is_held_outside_the_container():
    node = PaperNode(lambda pid, size_bytes: (pid, size_bytes) if pid < 100 else None, in_container=True)
    node.start(10, ALL).reserve(0, GIB)
    assert rank_gpus(node.report())[10][0].other_bytes == 0
    node.start(100).outside_torch[0] = 20 * GIB
    [gpu] = rank_gpus(node.report())[10]
    assert (gpu.non_torch_bytes, gpu.other_bytes) == (CONTEXT, 20 * GIB)


@given(st.sampled_from([lambda *_: None, lambda pid, _: (pid, 0) if pid < 100 else None]), st.booleans())
def test_with_no_sizes_siblings_are_known_by_their_allocators_and_strangers_by_having_come_first(lists, stranger):
    node = PaperNode(lists, in_container=True)
    if stranger:
        node.start(100).outside_torch[0] = 20 * GIB
    node.report()
    for pid in (10, 11):
        node.start(pid, ALL).reserve(0, 5 * GIB)
    node.processes[-1].outside_torch[0] = 8 * GIB  # a library of its own
    gpu = rank_gpus(node.report())[10][0]
    assert (gpu.sibling_bytes, gpu.other_bytes, gpu.HasField("other_bytes")) == (
        5 * GIB,
        20 * GIB * stranger,
        stranger,
    )
    assert not gpu.HasField("non_torch_bytes") and not gpu.HasField("process_bytes")
