"""What the probe does where its usual ways fail, on torch's real allocator."""

import pytest

from support.host import HOLLOW, PYTHON, RANKMEM

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("post_mortem_limits")]
LAYER_BYTES = 4 * 4096**2
ATTACHES_LATE = """
import torch, rankmem
model = torch.nn.Linear(8, 8).cuda()
rankmem.attach()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    model(torch.ones(8).cuda()).sum().backward()
    optimizer.step()
"""


def faults(job):
    return [(fault["hook"], fault["kind"]) for fault in job["ranks"][0]["hook_faults"]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("strips_the_hook", [("steps", "stripped")]),
        ("breaks_the_breakdown", [("breakdown", "failing")]),
        ("has_frozen_copies", []),
    ],
)
def test_a_hook_that_does_not_work_is_counted_and_the_job_runs_on(nursery, name, expected):
    forked = nursery.start(f"probe_cases.{name}")
    forked.result()
    assert faults(forked.job()) == expected


def test_with_a_layout_that_it_cannot_prove_it_says_so_and_reads_at_the_ends_of_steps(nursery):
    forked = nursery.start("probe_cases.has_another_layout")
    assert forked.job()["ranks"][0]["peak_allocated_bytes"] == forked.result()
    assert faults(forked.job()) == [("allocator", "missing")]


def test_the_breakdown_has_copies_that_no_optimizer_knows_and_what_else_is_kept(nursery):
    forked = nursery.start("probe_cases.has_frozen_copies")
    parts = forked.job()["ranks"][0]["parts"]
    assert parts["weights_bytes"] == pytest.approx(4 * LAYER_BYTES, rel=0.001)
    assert parts["other_tensors_bytes"] == pytest.approx(forked.result()[1], rel=0.03)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_model_that_is_gone_by_the_exit_is_still_in_the_post_mortem(nursery, steps):
    account = nursery.start("probe_cases.tidies_up_before_dying", steps=steps).oom()["account"]
    assert (account["weights_bytes"], account["optimizer_bytes"]) == (2 * LAYER_BYTES, 4 * LAYER_BYTES * bool(steps))


def test_every_oom_of_a_storm_is_counted(nursery):
    job = nursery.start("probe_cases.storms", times=5000).job()
    assert (job["caught_ooms"], job["alerts"]) == (5000, [])


def test_the_probes_thread_never_holds_what_a_retry_needs(nursery):
    assert nursery.start("probe_cases.retries", times=1500).result() == 0


@pytest.mark.parametrize("name", ["waits_for_a_dead_thread", "hangs_after_a_librarys_error"])
def test_a_rank_that_is_stuck_pages_while_it_lives(nursery, name):
    job = nursery.start(f"probe_cases.{name}").job(lambda job: any(oom["fatal"] for oom in job["ooms"]))
    assert ([alert["name"] for alert in job["alerts"]], job["ranks"][0]["state"]) == (["OutOfMemory"], "live")


def test_the_wrapped_exits_still_pickle_and_do_not_bind(nursery):
    assert nursery.start("probe_cases.uses_exits_as_values").result() == [3, True, True]


def test_its_hooks_on_modules_break_no_graph_and_cause_no_recompilation(nursery):
    assert nursery.start("probe_cases.compiles_code_that_makes_modules").result() == 1


def test_a_model_that_is_older_than_the_probe_gets_no_breakdown_and_says_why(host):
    result, [job] = host.watch("env", "RANKMEM_ATTACH=0", PYTHON, "-c", ATTACHES_LATE)
    assert (job["ranks"][0]["parts"], faults(job)) == (None, [("breakdown", "missing")])
    assert "before attach()" in " ".join(result.stderr.split())


def test_on_a_torch_that_is_too_old_it_stands_down_and_says_so(bare_host):
    (bare_host.folder / "torch.py").write_text(
        (HOLLOW / "torch.py").read_text() + "__version__ = '1.13.1+cu117'\ncuda._lazy_call = lambda work: work()\n"
    )
    job = "import sys, threading; before = sys.exit; import torch; print(sys.exit is before, threading.active_count())"
    result = bare_host.finish(RANKMEM, "run", "--", PYTHON, "-c", job, cwd=bare_host.folder)
    assert result.stdout == "True 1\n"
    assert "torch 1.13.1+cu117 is older than 2.0, so the probe stands down" in result.stderr
