"""The OOM of a rank that dies while its agent is frozen or down, and what else can come on that socket."""

import array
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmem._reporter import EXIT_FALLBACK_SUFFIX
from rankmem._transport import send_datagram
from rankmem_agent.model.node import NodeModel
from rankmem_agent.ranks import exit_fallback
from rankmem_agent.ranks.exit_fallback import ExitFallback
from rankmem_agent.ranks.quotas import Limits, Quotas
from rankmem_agent.ranks.sockets import SO_PASSRIGHTS, SOCKET_PATH_LIMIT, claim_socket, listening, path_beside
from rankmem_proto.address import SetupError
from rankmem_proto.v1.collector_pb2 import OUTCOME_FATAL
from rankmem_proto.v1.observation_pb2 import Departure, Observation, RankEvent
from rankmem_proto.v1.rank_pb2 import Goodbye, Identity, Oom, RankMessage, Sample
from support.host import PROGRAMS, PYTHON
from support.reports import has_ended, job_when
from support.waiting import wait_for


def final_messages(name="p"):
    return [
        RankMessage(identity=Identity(process_id=name, job_id="job")),
        RankMessage(oom=Oom(id=f"{name}-1", at=1, escaped=True)),
        RankMessage(sample=Sample()),
        RankMessage(goodbye=Goodbye(exit_status=1)),
    ]


def framed(messages):
    return b"".join(each.ByteSize().to_bytes(4, "big") + each.SerializeToString() for each in messages)


class Node:
    def __init__(self, path, listener):
        self.path, self.listener, self.now = path, listener, 0.0
        self.quotas, self._model = Quotas(Limits()), NodeModel("node")
        self._fallback = ExitFallback(listener, self.quotas, lambda: self.now)

    def leave(self, name="p"):
        send_datagram(f"{self.path}{EXIT_FALLBACK_SUFFIX}", [each.SerializeToString() for each in final_messages(name)])

    def send(self, data, *control):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendmsg([data], control, socket.MSG_DONTWAIT, str(path_beside(self.path)))

    def cycle(self, *events):
        observation = Observation(before_cards=events)
        self._fallback.add_to(observation)
        return self._model.report(observation).ranks


@pytest.fixture(scope="module")
def path():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "agent.sock")


@contextlib.contextmanager
def node_at(path, fd_store=None):
    with listening(path, fd_store) as listener:
        yield Node(path, listener)


@pytest.fixture
def node(path):
    with node_at(path) as node:
        yield node


def streamed(pid, *messages):
    return [RankEvent(process_id=f"{os.getuid()}-{pid}-p", message=message) for message in messages]


def departure(pid):
    return RankEvent(process_id=f"{os.getuid()}-{pid}-p", departure=Departure())


def ooms(ranks):
    return [(event.oom.id, event.outcome) for rank in ranks for event in rank.ooms]


def test_a_rank_that_was_never_heard_lives_and_dies_once_as_the_user_that_the_kernel_names(node):
    node.leave()
    node.leave()
    (rank,) = node.cycle()
    assert (ooms([rank]), rank.exit.status) == ([("p-1", OUTCOME_FATAL)], 1)
    assert (rank.HasField("uid"), rank.uid) == (True, os.getuid())
    assert rank.identity.process_id == f"{os.getuid()}-{os.getpid()}-p"


@pytest.mark.parametrize("is_pid_known", [True, False])
@pytest.mark.parametrize("heard", range(1, 5))
@pytest.mark.parametrize("datagram_comes_at", range(3))
def test_a_datagram_and_a_stream_make_one_oom_and_one_exit_in_any_order(node, is_pid_known, heard, datagram_comes_at):
    pid = os.getpid() if is_pid_known else 0
    identity, *rest = streamed(pid, *final_messages()[:heard])
    ranks = []
    for number, events in enumerate(([], [identity], [*rest, departure(pid)], [])):
        if number == datagram_comes_at:
            node.leave()
        ranks += node.cycle(*events)
    assert ooms(ranks) == [("p-1", OUTCOME_FATAL)]
    assert [rank.exit.status for rank in ranks if rank.HasField("exit")] == [1]
    assert len({rank.identity.process_id for rank in ranks}) == 1


def test_one_process_cannot_end_another(node):
    node.cycle(*streamed(os.getpid() + 1, final_messages()[0]))
    node.leave()
    other, _ = node.cycle()
    assert not other.ooms
    assert not other.HasField("exit")


WHOLE = framed(final_messages())
BAD = {
    "empty": b"",
    "no protobuf": b"\0\0\0\2\xff\xff",
    "cut short": WHOLE[:-1],
    "out of order": framed(final_messages()[::-1]),
    "no goodbye": framed(final_messages()[:3]),
    "long text": framed(final_messages("p" * 201)),
    "oversized": WHOLE + bytes(exit_fallback.DATAGRAM_LIMIT_BYTES),
}


@pytest.mark.parametrize("data", BAD.values(), ids=BAD)
def test_a_bad_datagram_is_counted_and_the_next_is_taken(node, data):
    node.send(data)
    node.leave("next")
    assert ooms(node.cycle()) == [("next-1", OUTCOME_FATAL)]
    assert node.quotas.refusals == {"malformed": 1}


@given(st.integers(0, len(WHOLE)), st.binary(max_size=4), st.integers(0, 4))
def test_a_damaged_datagram_is_one_dead_rank_or_one_refusal(path, at, inserted, removed):
    with node_at(path) as node:
        node.send(WHOLE[:at] + inserted + WHOLE[at + removed :])
        assert len(node.cycle()) + node.quotas.refusals["malformed"] == 1
        assert not node.cycle()


@pytest.mark.parametrize("is_old_kernel", [True, False])
def test_a_passed_descriptor_is_not_kept(node, is_old_kernel):
    if is_old_kernel:
        with contextlib.suppress(OSError):
            node.listener.setsockopt(socket.SOL_SOCKET, SO_PASSRIGHTS, 1)
    near, far = socket.socketpair()
    with near:
        with far, contextlib.suppress(*(() if is_old_kernel else (PermissionError,))):
            node.send(WHOLE, (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [far.fileno()] * 200)))
        assert not node.cycle()
        assert near.recv(1, socket.MSG_DONTWAIT) == b""  # no copy of the far end is open


def test_a_user_has_an_allowance_that_comes_back(node):
    def is_taken(name):
        node.leave(name)
        return bool(node.cycle())

    allowed = exit_fallback.DATAGRAMS_PER_USER
    assert [is_taken(str(number)) for number in range(allowed + 1)] == [True] * allowed + [False]
    assert node.quotas.refusals == {"last_words": 1}
    node.now += exit_fallback.ALLOWANCE_SECONDS + 1
    assert is_taken("later")


def test_the_probe_neither_waits_nor_raises_when_the_socket_is_full_or_gone(path):
    queue_length = int(Path("/proc/sys/net/unix/max_dgram_qlen").read_text())
    with node_at(path) as node:
        assert path_beside(path).stat().st_mode & 0o777 == 0o666
        for number in range(queue_length + 5):
            node.leave(str(number))
        assert len(node.cycle()) == min(queue_length + 1, exit_fallback.DATAGRAMS_PER_USER)
    node.leave()
    assert not list(path.parent.iterdir())


class FdStore:
    held = None

    def kept(self):
        return self.held and self.held.dup()

    def keep(self, listener):
        self.close()
        self.held = listener.dup()

    def close(self):
        if self.held:
            self.held.close()


def test_a_kept_socket_serves_the_next_agent_unless_it_has_moved_or_gone(bare_host):
    with contextlib.closing(FdStore()) as fd_store:
        with node_at(bare_host.socket, fd_store) as first:
            pass
        first.leave()
        with node_at(bare_host.socket, fd_store) as second:
            assert second.cycle()
        path_beside(bare_host.socket).unlink()
        for path in (bare_host.socket, bare_host.folder / "moved.sock"):
            with node_at(path, fd_store) as later:
                later.leave()
                assert later.cycle()


def test_a_path_that_is_too_long_or_taken_gets_one_line(bare_host):
    with pytest.raises(SetupError, match=r"\.oom: a socket's path has at most 107 bytes"):
        claim_socket(Path(f"{bare_host.folder}/".ljust(SOCKET_PATH_LIMIT, "x")))
    path_beside(bare_host.socket).write_text("mine")
    with pytest.raises(SetupError, match="is not a socket"), node_at(bare_host.socket):
        pass
    assert path_beside(bare_host.socket).read_text() == "mine"


def test_a_frozen_agent_reports_the_ranks_that_died_meanwhile(bare_host):
    def start(job_id):
        how = {"cwd": PROGRAMS / "paper_torch", "stdin": subprocess.PIPE, "text": True}
        return bare_host.start(PYTHON, "train.py", env={"RANKMEM_JOB_ID": job_id}, **how)

    collector = bare_host.collector()
    agent, known = bare_host.agent(collector), start("known")
    wait_for(collector.jobs, "the first job")
    agent.send_signal(signal.SIGSTOP)
    for rank in (known, start("unknown")):
        rank.communicate("die\n", timeout=60)
        assert rank.output.splitlines()[-1].startswith("torch.OutOfMemoryError")
    agent.send_signal(signal.SIGCONT)

    for job_id in ("known", "unknown"):
        job = job_when(collector, has_ended, job_id=job_id)
        assert (len(job["ranks"]), [oom["fatal"] for oom in job["ooms"]]) == (1, [True])
        wait_for(lambda job_id=job_id: collector.series("rankmem_alert", alert="OutOfMemory", job_id=job_id), "a page")
    agent.terminate()
    assert (agent.wait(), len(collector.jobs()), list(bare_host.folder.glob("agent.sock*"))) == (0, 2, [])
