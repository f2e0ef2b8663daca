import itertools
import json
import math
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankmem import _layouts, _topology
from support.host import PROGRAMS, PYTHON

ZERO = ["zero 1 with AdamW", "zero 2 with AdamW", "zero 3 with AdamW", "zero 2 with Muon"]
EXPECTED = {
    "fsdp2 with no mesh": {"dp": [5, 8]},
    "hsdp with tp": {"dp": [6, 12], "tp": [1, 2]},
    "one axis over the whole world": {"tp": [3, 4]},
    "ranks out of order": {"pp": [1, 2], "dp": [0, 2]},
    "names of the user's own": {},
    "torchtitan": {"pp": [2, 4], "dp": [3, 4], "cp": [0, 2], "tp": [1, 2], "ep": [1, 4]},
    "accelerate": {"dp": [5, 6], "cp": [0, 2], "tp": [1, 2]},
    "two stages a rank": {"pp": [2, 4], "dp": [1, 2]},
    "a pipeline of one rank": {},
    "megatron": {"pp": [2, 4], "dp": [3, 4], "cp": [0, 2], "tp": [1, 2], "ep": [2, 4]},
    "megatron in another order": {"dp": [5, 8], "pp": [2, 4], "tp": [1, 2]},
    "megatron with no pipeline": {"dp": [22, 32], "tp": [1, 2]},
    **{case: {"dp": [3, 4]} for case in ZERO},
    "deepspeed pipeline": {"pp": [2, 4], "dp": [1, 3], "tp": [1, 2]},
    "deepspeed experts": {"dp": [6, 8], "ep": [2, 4]},
    "vllm": {"dp": [1, 2], "pp": [2, 4], "tp": [1, 2], "ep": [3, 4]},
    "vllm beside a trainer": {"dp": [13, 16]},
    "settings fill the gaps": {"pp": [2, 4], "tp": [1, 2]},
}


@pytest.mark.gpu
def test_each_framework_gives_its_coordinates_and_zero_its_steps(host):
    printed = host.folder / "results.json"
    eager = {"TORCHDYNAMO_DISABLE": "1"}  # DeepSpeed's Muon would compile itself
    result, jobs = host.watch(PYTHON, PROGRAMS / "topology_frameworks.py", printed, env=eager)

    assert result.returncode == 0, result.stderr
    results = json.loads(printed.read_text())
    assert {case: found["coordinates"] for case, found in results.items()} == EXPECTED
    for case in ("torchtitan", "accelerate", "megatron", "megatron in another order", "megatron with no pipeline"):
        by_its_own_account = {axis: place for axis, place in results[case]["own"].items() if place[1] > 1}
        assert results[case]["coordinates"] == by_its_own_account
    assert not results["two stages a rank"]["kept_alive"]
    assert [results[case]["steps"] for case in ZERO] == [3] * len(ZERO)  # of two passes and four groups each
    [[last_played]] = (job["ranks"] for job in jobs)
    assert (last_played["rank"], last_played["pp_stage"], last_played["coordinates"]) == (5, 2, {"pp": 2, "tp": 1})


@pytest.mark.parametrize(
    ("names", "sizes", "expected"),
    [
        ("DP TP", (4, 2), {"dp": (2, 4), "tp": (1, 2)}),
        ("replicate shard", (2, 4), {"dp": (5, 8)}),
        ("data_parallel sequence_parallel", (2, 4), {"dp": (1, 2), "cp": (1, 4)}),
        ("dp_replicate cp dp_shard", (2, 2, 2), {"dp": (3, 4), "cp": (0, 2)}),
        ("dp_replicate efsdp ep", (2, 2, 2), {"ep": (1, 2)}),
        ("world", (8,), {}),
    ],
)
def test_the_sixth_member_of_a_mesh(names, sizes, expected):
    assert _layouts.in_mesh(5, names.split(), sizes) == expected


@given(st.dictionaries(st.sampled_from(["pp", "tp", "dp", "cp", "ep"]), st.integers(2, 3), min_size=1), st.data())
def test_a_layout_deals_out_ranks_with_its_last_axis_fastest(sizes, data):
    unsized = data.draw(st.sampled_from([None, *sizes]))
    env = {"RANKMEM_LAYOUT": ",".join(axis if axis == unsized else f"{axis}={size}" for axis, size in sizes.items())}
    for rank, indexes in enumerate(itertools.product(*map(range, sizes.values()))):
        expected = {axis: (index, sizes[axis]) for axis, index in zip(sizes, indexes, strict=True)}
        assert _layouts.from_settings(env, rank, math.prod(sizes.values())) == expected


@pytest.mark.parametrize(
    ("layout", "own", "rank", "world_size", "expected"),
    [
        ("", "pp=1/4, TP=0/2", None, None, {"pp": (1, 4), "tp": (0, 2)}),
        ("", "pp=0/1", 0, 8, {}),
        ("pp=1,dp", "", 3, 8, {"dp": (3, 8)}),
        ("pp=4,tp=2", "", 3, None, {"pp": (1, 4), "tp": (1, 2)}),
        ("pp=4,tp=2", "pp=3/4,ep=1/8", 3, 8, {"pp": (3, 4), "tp": (1, 2), "ep": (1, 8)}),
        ("pp=4,dp", "", 3, None, {}),
        ("pp=4", "", None, None, {}),
    ],
)
def test_settings(layout, own, rank, world_size, expected):
    env = {"RANKMEM_LAYOUT": layout, "RANKMEM_COORDINATES": own}
    assert _layouts.from_settings(env, rank, world_size) == expected


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("RANKMEM_LAYOUT", "pipe=8", "should read like pp=4,dp,tp=2"),
        ("RANKMEM_LAYOUT", "pp=2,pp=4", "at most once"),
        ("RANKMEM_LAYOUT", "pp=0", "should read like"),
        ("RANKMEM_LAYOUT", "pp,dp", "one axis only"),
        ("RANKMEM_LAYOUT", "pp=4", "lays out 4 ranks, and this is rank 3 of 8"),
        ("RANKMEM_LAYOUT", "pp=3,dp", "lays out 3 ranks"),
        ("RANKMEM_COORDINATES", "pp=4/4", "counts from 0"),
        ("RANKMEM_COORDINATES", "pp=1", "should read like pp=1/4"),
    ],
)
def test_a_bad_setting_gets_one_line_once(monkeypatch, capfd, name, value, complaint):
    monkeypatch.setattr(os, "environ", {name: value, "RANK": "3", "WORLD_SIZE": "8"})
    _topology._print_once.cache_clear()

    topology = _topology.Topology()
    assert topology.coordinates() == topology.coordinates() == {}
    [line] = capfd.readouterr().err.splitlines()
    assert name in line
    assert complaint in line


SETTING = st.lists(st.sampled_from(["pp", "dp", "=", "/", ",", " ", "0", "2", "4", "-", "٣"])).map("".join)


@given(SETTING, SETTING, st.none() | st.integers(0, 9), st.none() | st.integers(0, 9))
def test_any_setting_gives_real_axes_or_a_complaint(layout, own, rank, world_size):
    try:
        found = _layouts.from_settings({"RANKMEM_LAYOUT": layout, "RANKMEM_COORDINATES": own}, rank, world_size)
    except _layouts.SettingError as error:
        assert str(error).startswith("RANKMEM_")
    else:
        assert all(0 <= index < size and size > 1 for index, size in found.values())
