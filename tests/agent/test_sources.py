"""What a real agent reports when one of its sources is missing, slow or frozen."""

import psutil

from support.cards import holder
from support.rank import MIB, Rank
from support.reports import has_ended, job_when
from support.waiting import wait_for


def wait_for_nvml(collector, state):
    def current():
        return [each.labels["state"] for each in collector.series("rankmem_node_nvml_state") if each.value]

    wait_for(lambda: current() == [state], lambda: f"NVML to be {state}, not {current()}")


def test_with_no_nvml_it_reports_host_memory_and_then_the_allocator(bare_host):
    collector = bare_host.collector()
    agent = bare_host.agent(collector)
    agent.says(r"no figures from NVML \(.*Not Found.*\); no probe is connected")
    wait_for_nvml(collector, "absent")

    rank = Rank(bare_host, rank=0)
    [shown] = job_when(collector, lambda job: job["ranks"][0]["host_bytes"])["ranks"]
    assert shown["pid"] == rank.pid
    assert 0.5 < shown["host_bytes"] / psutil.Process(rank.pid).memory_info().rss < 2
    assert shown["peak_allocated_bytes"] is None
    agent.says("reporting the ranks' host memory; none has allocated on a GPU")

    rank.hold(mib=100)
    [shown] = job_when(collector, lambda job: job["ranks"][0]["allocated_bytes"])["ranks"]
    assert (shown["allocated_bytes"], shown["headroom_bytes"], shown["non_torch_bytes"]) == (100 * MIB, None, None)
    agent.says("no figures from NVML .*; reporting the ranks' allocators")
    assert not collector.series("rankmem_gpu_total_bytes")


def test_with_no_probe_it_reports_gpus_and_processes(host):
    collector = host.collector()
    agent = host.agent(collector)
    holding = holder(host, gpu=3, mib=2048, env={"RANKMEM_JOB_ID": "job"})
    agent.says("reporting 8 GPUs and their processes; no probe is connected")

    [shown] = job_when(collector, bool)["ranks"]
    assert (shown["pid"], shown["probed"], shown["gpu_index"]) == (holding.pid, False, 3)
    assert (shown["process_bytes"], shown["peak_allocated_bytes"]) == ((2048 + 416) * MIB, None)
    assert sorted(each.value for each in collector.series("rankmem_gpu_used_bytes")) == [0] * 7 + [(2048 + 416) * MIB]
    holding.kill()
    holding.wait()
    job_when(collector, has_ended)


def test_frozen_nvml_is_called_stuck_while_ranks_go_on_and_a_dead_reader_is_replaced(host):
    collector = host.collector()
    agent = host.agent(collector)
    rank = Rank(host, rank=0)
    rank.hold(mib=1000)
    [shown] = job_when(collector, lambda job: job["ranks"][0]["non_torch_bytes"])["ranks"]
    assert (shown["non_torch_bytes"], shown["headroom_bytes"]) == (416 * MIB, (40960 - 620 - 416 - 1000) * MIB)

    [reader] = psutil.Process(agent.pid).children()
    reader.suspend()
    wait_for_nvml(collector, "stuck")
    rank.hold(mib=500)
    [shown] = job_when(collector, lambda job: job["ranks"][0]["allocated_bytes"] == 1500 * MIB)["ranks"]
    assert shown["headroom_bytes"] is None
    assert not collector.series("rankmem_gpu_free_bytes"), "old figures must not pass for new ones"
    assert psutil.Process(agent.pid).children() == [reader], "blocked readers must not pile up"

    reader.kill()
    wait_for_nvml(collector, "ok")
    job_when(collector, lambda job: job["ranks"][0]["headroom_bytes"] == (40960 - 620 - 416 - 1500) * MIB)


def test_nvml_that_is_always_slow_still_gives_figures(host):
    collector = host.collector()
    host.agent(collector, env={"GPUSIM_NVML_MS": "800"})
    Rank(host, rank=0).hold(mib=1000)
    job_when(collector, lambda job: job["ranks"][0]["non_torch_bytes"] == 416 * MIB)
