"""The real pynvml meets each fault of a simulated driver. What cannot be measured is absent, and the rest goes on."""

import itertools
import sys

import psutil
import pytest

from rankmem_client.client import ask_agent
from rankmem_proto.v1.machine_pb2 import NvmlState
from support.cards import holder, set_conditions
from support.host import Host
from support.rank import MIB, Rank
from support.reports import job_when
from support.waiting import wait_for

pytestmark = pytest.mark.xdist_group("nvml-faults")

GPU, DRIVER, CONTEXT, HELD, NEIGHBOUR = 40960, 620, 416, 1000, 200
FIGURES = ("allocated", "process", "non_torch", "other", "headroom")
ALL_KNOWN = {
    "allocated": HELD,
    "process": HELD + CONTEXT,
    "non_torch": CONTEXT,
    "other": NEIGHBOUR + CONTEXT,
    "headroom": GPU - DRIVER - HELD - NEIGHBOUR - 2 * CONTEXT,
}
ONLY_THE_ALLOCATOR = dict.fromkeys(FIGURES) | {"allocated": HELD}


class Node:
    """Four GPUs. Each test's rank is on the second, with a neighbour."""

    def __init__(self, host):
        self.host, self.collector = host, host.collector()
        self.agent = host.agent(self.collector)
        self.names, self.processes = map(str, itertools.count()), []

    def under(self, *conditions):
        set_conditions(self.host, *conditions)

    def start_job(self, neighbour=True):
        self.job_id = next(self.names)
        self.rank = Rank(self.host, job_id=self.job_id, rank=0)
        self.rank.hold(mib=HELD, gpu=1)
        self.processes += [self.rank.process, *([holder(self.host, 1, NEIGHBOUR)] if neighbour else [])]

    def end_processes(self):
        while self.processes:
            self.processes[-1].kill()
            self.processes.pop().wait()

    def shows(self, expected):
        """Waits until the rank has these figures, in MiB, and returns the rank."""

        def matches(job):
            sizes = {name: job["ranks"][0][f"{name}_bytes"] for name in FIGURES}
            return {name: size and size / MIB for name, size in sizes.items()} == expected

        job = job_when(self.collector, matches, self.job_id)
        assert not job["alerts"]
        return job["ranks"][0]

    def status(self, state, error=""):
        def reached():
            gpus = ask_agent(str(self.host.socket), "Inspect").cards
            return NvmlState.Name(gpus.state).endswith(state) and error in gpus.error and gpus

        return wait_for(reached, f"NVML to be {state}, with {error!r}")

    def mib(self, figure):
        return sorted(each.value / MIB for each in self.collector.series(f"rankmem_gpu_{figure}_bytes"))

    def retry_now(self):
        for method in ("Pause", "Resume"):
            ask_agent(str(self.host.socket), method)


@pytest.fixture(scope="module")
def shared_node():
    with Host("node", real_gpu=False, gpus=4) as host:
        yield Node(host)


@pytest.fixture
def node(shared_node):
    yield shared_node
    shared_node.end_processes()
    shared_node.under()
    assert "Traceback" not in shared_node.agent.output + shared_node.collector.process.output


def test_a_driver_that_loads_late_is_found_and_an_upgraded_one_gets_a_new_reader(node):
    node.under("no-driver")
    node.status("FAILED", "Driver Not Loaded")
    node.start_job()
    node.shows(ONLY_THE_ALLOCATOR)
    assert not node.mib("total")
    node.under()
    node.shows(ALL_KNOWN)

    node.under("version=2")
    node.agent.says("no figures from NVML .*version mismatch")
    node.status("OK")
    node.shows(ALL_KNOWN)


@pytest.mark.parametrize(("condition", "error"), [("mismatch", "version mismatch"), ("revoked", "GPU 3: Unknown")])
def test_when_no_gpu_can_be_read_nvml_has_failed(node, condition, error):
    node.start_job()
    node.shows(ALL_KNOWN)
    node.under(condition)
    node.status("FAILED", error)
    node.shows(ONLY_THE_ALLOCATOR)
    assert not node.mib("free")
    node.under()
    node.retry_now()
    node.shows(ALL_KNOWN)


def test_a_call_that_hangs_holds_up_neither_an_oom_nor_a_pause(node):
    node.start_job()
    node.shows(ALL_KNOWN)
    node.under("hang")
    node.status("STUCK")
    node.shows(ONLY_THE_ALLOCATOR)
    node.rank.oom(gpu=1, escaped=True)
    job_when(node.collector, lambda job: job["alerts"], node.job_id)
    assert len(psutil.Process(node.agent.pid).children()) == 1
    ask_agent(str(node.host.socket), "Pause")
    assert not psutil.Process(node.agent.pid).children()
    node.under()
    assert len(ask_agent(str(node.host.socket), "Resume").cards.cards) == 4


def test_one_gpu_that_is_lost_or_forbidden_leaves_the_others_and_comes_back(node):
    node.start_job()
    node.under("lost=2")
    assert node.status("OK", "GPU 2: GPU is lost").lost_cards == 1
    wait_for(lambda: len(node.mib("total")) == 3, "the lost GPU's series to go")
    node.shows(ALL_KNOWN)
    node.under("lost=1", "forbidden=2")
    assert node.status("OK", "GPU 1: GPU is lost; GPU 2: Insufficient Permissions").lost_cards == 1
    node.shows(ONLY_THE_ALLOCATOR)
    node.under()
    node.shows(ALL_KNOWN)
    assert node.mib("total") == [GPU] * 4


@pytest.mark.parametrize(
    ("condition", "absent", "gpu_figures"),
    [
        ("r470", (), {"driver": 0, "free": 4}),
        ("wsl", ("process", "non_torch", "other"), {"driver": 0, "free": 4}),
        ("unified", ("headroom",), {"total": 0, "used": 0, "free": 0}),
        ("no-lists", ("process", "non_torch", "other"), {"driver": 4, "free": 4}),
        ("zeros", ("process", "non_torch", "other"), {"driver": 4, "free": 4}),
        ("bad-name", (), {"driver": 4, "free": 4}),
        ("r535", ("other",), {"driver": 4, "free": 4}),
    ],
)
def test_what_a_driver_cannot_tell_is_absent(node, condition, absent, gpu_figures):
    node.under(condition)
    node.start_job()
    node.shows(ALL_KNOWN | dict.fromkeys(absent))
    assert {figure: len(node.mib(figure)) for figure in gpu_figures} == gpu_figures
    incomplete = [gpu.holders_incomplete for gpu in node.status("OK").cards]
    assert incomplete == {"no-lists": [True] * 4, "r535": [False, True, False, False]}.get(condition, [False] * 4)


def test_a_process_listed_with_no_bytes_erases_nothing(node):
    peer = holder(node.host, 2, 100)
    node.processes.append(peer)
    node.under(f"peer={peer.pid}")
    node.start_job()
    node.shows(ALL_KNOWN)
    assert sorted(each.value for each in node.collector.series("rankmem_gpu_processes")) == [1, 1, 1, 3]


def test_page_cache_on_a_gpu_that_is_a_numa_node_is_no_process_and_takes_no_headroom(node):
    cache = holder(node.host, 1, 37000)
    node.processes.append(cache)
    node.under("numa", f"unlisted={cache.pid}")
    node.retry_now()
    node.start_job()
    node.shows(ALL_KNOWN)
    node.under()
    node.retry_now()


@pytest.mark.parametrize("torch_gives", ["instance-uuid", "parent-uuid"])
def test_under_mig_the_instance_is_the_unit_of_capacity(node, torch_gives):
    node.under("mig=2", torch_gives)
    node.processes.append(holder(node.host, 0, 30000))  # on the same GPU, in the other instance
    node.start_job()
    shown = node.shows(ALL_KNOWN)
    gpus = node.status("OK").cards
    assert [gpu.index for gpu in gpus] == [0, 0, 1, 1]
    assert gpus[0].parent_uuid == gpus[1].parent_uuid != gpus[2].parent_uuid
    assert [gpu["gpu_uuid"] for gpu in shown["cards"]] == [gpus[1].uuid]
    assert gpus[1].uuid.startswith("MIG-")


def test_mps_clients_are_found_in_their_own_list_and_the_server_is_no_job(node):
    server = holder(node.host, 1, NEIGHBOUR, name="nvidia-cuda-mps-server", env={"PYTHONHOME": sys.base_prefix})
    client = holder(node.host, 2, 100, env={"RANKMEM_JOB_ID": "client"})
    node.processes += [server, client]
    node.under(f"mps={server.pid}")
    node.start_job(neighbour=False)
    node.shows(ALL_KNOWN)
    assert job_when(node.collector, bool, "client")["ranks"][0]["process_bytes"] == (100 + CONTEXT) * MIB
    assert server.pid not in [rank["pid"] for job in node.collector.jobs() for rank in job["ranks"]]
