"""What the probe reports of torch's real allocator, and of each way in which an OOM can end."""

import pytest

from support.fates import Fates
from support.host import Host
from support.reports import has_ended, job_when, outcomes

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("probe-allocator")]

MIB = 1 << 20


@pytest.fixture(scope="module")
def host(request):
    with Host("node", real_gpu=request.config.getoption("--real-gpu")) as shared:
        yield shared


@pytest.fixture(scope="module")
def collector(host):
    collector = host.collector()
    host.agent(collector, patient=True)
    return collector


@pytest.fixture(scope="module")
def fates(host, collector):
    return Fates(host)


@pytest.mark.parametrize(
    ("fate", "status", "outcome"),
    [
        ("uncaught", 1, "fatal"),
        ("wrapped", 1, "fatal"),
        ("sys_exit_1", 1, "fatal"),
        ("os_exit_1", 1, "fatal"),
        ("exit_0", 0, "caught"),
        ("went_on", 1, "caught"),
    ],
)
def test_an_oom_is_fatal_or_caught_by_what_follows_it(collector, fates, fate, status, outcome):
    fates.begin_and_pause(fate)
    job_when(collector, bool, fate)
    fates.go_on()
    assert fates.status(fate) == status
    job = job_when(collector, has_ended, fate)
    assert [(oom["outcome"], oom["requested_bytes"]) for oom in job["ooms"]] == [(outcome, 1 << 42)]
    assert [alert["name"] for alert in job["alerts"]].count("OutOfMemory") == (outcome == "fatal")
    assert job["ooms"][0]["gpu_uuid"].startswith("GPU-")


def test_a_rank_that_is_killed_while_it_handles_an_oom_has_died_of_it(collector, fates):
    fates.begin_and_pause("killed")
    fates.go_on()
    job_when(collector, lambda job: outcomes(job) == ["pending"], "killed")
    fates.go_on()
    assert fates.status("killed") == -9
    assert outcomes(job_when(collector, has_ended, "killed")) == ["fatal"]


def test_an_oom_on_the_very_first_allocation_is_seen(collector, fates):
    fates.begin("first_allocation")
    [oom] = job_when(collector, has_ended, "first_allocation")["ooms"]
    assert (oom["fatal"], oom["requested_bytes"], oom["allocated_bytes"]) == (True, 1 << 42, 0)


def test_a_job_with_no_cuda_shows_its_rank_and_host_memory_and_stays_off_the_gpus(collector, fates):
    fates.begin_and_pause("no_cuda")
    [rank] = job_when(collector, lambda job: job["ranks"][0]["host_bytes"], "no_cuda")["ranks"]
    fates.go_on()
    assert (rank["steps"], rank["cards"]) == (1, [])
    assert fates.status("no_cuda") == 0


def test_each_gpu_of_one_process_is_reported(host, collector, fates):
    host.needs_gpus(2)
    fates.begin_and_pause("two_cards")

    def is_joined(job):
        return sum(bool(gpu["non_torch_bytes"]) for gpu in job["ranks"][0]["cards"]) == 2

    [rank] = job_when(collector, is_joined, "two_cards")["ranks"]
    fates.go_on()
    held = {gpu["allocated_bytes"] // MIB: gpu["gpu_uuid"] for gpu in rank["cards"]}
    assert sorted(held) == [300, 700]
    assert held[300] != held[700] == rank["gpu_uuid"]


def test_a_fraction_cap_bounds_headroom_and_retries_are_counted(collector, fates):
    fates.begin("capped")
    job = job_when(collector, has_ended, "capped")
    [rank] = job["ranks"]
    assert rank["cap_bytes"] // MIB == 1024
    assert rank["peak_allocated_bytes"] == 700 * MIB
    assert rank["headroom_bytes"] == rank["cap_bytes"] - 700 * MIB
    assert rank["retries"] == 2
    assert outcomes(job) == ["fatal"]


def test_the_peak_outlives_the_jobs_own_reset_of_torchs_counter(collector, fates):
    fates.begin_and_pause("peak_reset")
    job_when(collector, lambda job: job["ranks"][0]["peak_allocated_bytes"], "peak_reset")
    fates.go_on()
    assert job_when(collector, has_ended, "peak_reset")["ranks"][0]["peak_allocated_bytes"] == 900 * MIB


def test_cuda_malloc_async_gives_sizes_and_leaves_its_other_counters_unknown(host, collector):
    fates = Fates(host, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    fates.begin_and_pause("spike")
    [rank] = job_when(collector, lambda job: job["ranks"][0]["peak_allocated_bytes"], "spike")["ranks"]
    fates.go_on()
    assert (rank["allocated_bytes"] // MIB, rank["peak_allocated_bytes"] // MIB, rank["retries"]) == (100, 500, None)
    assert fates.status("spike") == 0
    assert fates.process.output == "spike waits\nspike ended with 0\n"
