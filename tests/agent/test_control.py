"""`rankmem pause` and `rankmem resume`, on a real agent."""

import contextlib

import grpc
import psutil
import pytest

from rankmem_proto import channels, rpc
from rankmem_proto.local_socket import proof_of_identity
from rankmem_proto.rpc import CONTROL_SERVICE
from rankmem_proto.v1.control_pb2 import ControlRequest
from support.cards import holder, set_conditions
from support.host import RANKMEM
from support.rank import MIB, Rank
from support.raw_rank import as_user
from support.reports import job_when


def holds_the_gpus(agent):
    family = [psutil.Process(agent.pid), *psutil.Process(agent.pid).children(recursive=True)]
    return any("libnvidia-ml" in mapping.path for process in family for mapping in process.memory_maps())


def test_a_paused_agent_lets_go_reports_ranks_and_pages_no_one(host):
    collector = host.collector()
    agent = host.agent(collector)
    rank = Rank(host, rank=0)
    rank.hold(mib=1000)
    job_when(collector, lambda job: job["ranks"][0]["headroom_bytes"])
    assert holds_the_gpus(agent)

    for _ in range(2):
        result = host.finish(RANKMEM, "pause")
        assert (result.returncode, result.stderr) == (0, "")
        assert not holds_the_gpus(agent)
    agent.says("paused by ")
    rank.hold(mib=500)
    job = job_when(collector, lambda job: job["ranks"][0]["allocated_bytes"] == 1500 * MIB)
    assert (job["ranks"][0]["headroom_bytes"], job["alerts"]) == (None, [])
    assert not collector.series("rankmem_gpu_free_bytes") and not holds_the_gpus(agent)
    assert [each.labels["state"] for each in collector.series("rankmem_node_nvml_state") if each.value] == ["paused"]

    set_conditions(host, "mismatch")
    result = host.finish(RANKMEM, "resume")
    assert result.returncode == 1 and "has resumed, but" in result.stderr and "version mismatch" in result.stderr
    host.finish(RANKMEM, "pause")
    set_conditions(host, "version=2")
    holder(host, 0, 100)
    assert host.finish(RANKMEM, "resume").stdout == "The agent is reading 8 GPUs.\n"
    job_when(collector, lambda job: job["ranks"][0]["other_bytes"] == (100 + 416) * MIB)

    host.finish(RANKMEM, "pause")
    agent.terminate()
    assert agent.wait() == 0 and "Traceback" not in agent.output
    result = host.finish(RANKMEM, "pause")
    assert (result.returncode, result.stderr) == (1, f"rankmem: no agent is listening at {host.socket}\n")
    host.agent(collector).says("reporting 8 GPUs")


def test_other_users_and_unverified_callers_can_only_look(host):
    agent = host.agent(host.collector())
    agent.says("reporting 8 GPUs")
    host.folder.chmod(0o755)
    with contextlib.ExitStack() as stack, channels.blocking_channel(channels.unix_target(host.socket)) as channel:
        with as_user(60001):
            proof = stack.enter_context(proof_of_identity(str(host.socket), 60))
        for metadata in (proof, ()):
            for method in ("Pause", "Resume"):
                with pytest.raises(grpc.RpcError) as refusal:
                    rpc.caller(channel, CONTROL_SERVICE, method)(ControlRequest(), 60, metadata)
                assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED
            assert len(rpc.caller(channel, CONTROL_SERVICE, "Inspect")(ControlRequest(), 60, metadata).cards.cards) == 8
    assert holds_the_gpus(agent)
