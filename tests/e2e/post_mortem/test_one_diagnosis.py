"""The same figures get the same cause, whether an agent reported them or a log printed them."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from rankmem_cli.commands.explain import explain
from rankmem_collector.state.fleet import Fleet
from rankmem_core.alerts.thresholds import Thresholds
from rankmem_core.oom.diagnosis import diagnose
from rankmem_core.processes import OtherProcess
from rankmem_core.wording import GIB
from rankmem_proto.v1 import machine_pb2
from rankmem_proto.v1.collector_pb2 import OUTCOME_FATAL, NodeReport, OomEvent, RankCard, RankReport
from rankmem_proto.v1.machine_pb2 import Card, Holder
from rankmem_proto.v1.rank_pb2 import Identity, Oom

TOTAL_GIB = 40
NEIGHBOUR = {"job_id": "theirs"}
STRAY = {"job_id": "job", "role": machine_pb2.ROLE_STRAY}


def reported(sizes, others, owner, source=""):
    """The collector's OOM for these GiB."""
    figures = {f"{name}_bytes": int(gib * GIB) for name, gib in sizes.items()}
    process_bytes = figures.pop("process_bytes")
    holders = [Holder(pid=pid, used_bytes=int(gib * GIB), **owner) for pid, gib in enumerate(others, 2)]
    event = OomEvent(
        oom=Oom(id="oom", device=0, source=source, **figures),
        outcome=OUTCOME_FATAL,
        rank_card=RankCard(process_bytes=process_bytes, other_bytes=0),
        card=Card(total_bytes=TOTAL_GIB * GIB, free_bytes=figures["free_bytes"], holders=holders),
    )
    identity = Identity(process_id="p", job_id="job", rank=0, world_size=1)
    fleet = Fleet(Thresholds())
    fleet.ingest(NodeReport(node="node", ranks=[RankReport(identity=identity, pid=1, steps=0, ooms=[event])]))
    [job] = fleet.jobs()
    [oom] = job.ooms.in_order()
    return oom


def explained(sizes, others):
    """`explain`'s answer to torch's message for these GiB."""
    listed = "".join(f"Process {pid} has {gib:.2f} GiB memory in use. " for pid, gib in enumerate(others, 2))
    message = (
        "CUDA out of memory. Tried to allocate {requested:.2f} GiB. GPU 0 has a total capacity of {total:.2f} GiB of "
        "which {free:.2f} GiB is free. {listed}Including non-PyTorch memory, this process has {process:.2f} GiB "
        "memory in use. {cap:.2f} GiB allowed; Of the allocated memory {allocated:.2f} GiB is allocated by PyTorch, "
        "and {cached:.2f} GiB is reserved by PyTorch but unallocated."
    ).format(**sizes, listed=listed, cached=sizes["reserved"] - sizes["allocated"])
    return json.loads(CliRunner().invoke(explain, ["--json", "-"], input=message).output)


def gpu(others, reserved, non_torch=0.5, **sizes):
    process = reserved + non_torch
    free = TOTAL_GIB - process - sum(others)
    whole = {"total": TOTAL_GIB, "cap": TOTAL_GIB, "allocated": reserved, "reserved": reserved}
    return {**whole, "process": process, "free": free, **sizes}


@pytest.mark.parametrize(
    ("cause", "sizes", "others", "owner"),
    [
        ("capacity", {"requested": 2, "reserved": 38.5}, [], None),
        ("fragmentation", {"requested": 4, "reserved": 38, "allocated": 25}, [], None),
        ("oversized_request", {"requested": 41, "reserved": 1}, [], None),
        ("fraction_cap", {"requested": 1, "reserved": 9.5, "cap": 10}, [], None),
        ("non_torch", {"requested": 2, "reserved": 9, "non_torch": 30}, [], None),
        ("other_process", {"requested": 2, "reserved": 9}, [30], NEIGHBOUR),
        ("stray_context", {"requested": 2, "reserved": 35}, [0.5] * 7, STRAY),
        ("unknown", {"requested": 1, "reserved": 9}, [], None),
    ],
)
def test_the_allocators_failure(cause, sizes, others, owner):
    sizes = gpu(others, **sizes)
    live, logged = reported(sizes, others, owner).diagnosis, explained(sizes, others)
    assert live.cause == logged["cause"] == cause
    assert (live.summary, live.needed_bytes) == (logged["summary"], logged["needed_bytes"])


@pytest.mark.parametrize(("cause", "reserved", "others"), [("other_process", 9.5, [30]), ("non_torch", 38.5, [1])])
def test_a_librarys_failure(cause, reserved, others):
    """NCCL prints none of the GPU's figures, so the agent's are cut down to what text could say."""
    oom = reported(gpu(others, reserved), others, NEIGHBOUR, source="NCCL")
    listed = tuple(OtherProcess(other.pid, other.used_bytes) for other in oom.context.others)
    assert oom.diagnosis.cause == diagnose(replace(oom.context, others=listed, history=None)).cause == cause
