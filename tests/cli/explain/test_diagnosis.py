from dataclasses import replace

import pytest

from rankmem_core.alerts.findings import CardUse, ProcessUse, find
from rankmem_core.oom.context import OomContext, OtherProcess
from rankmem_core.oom.diagnosis import diagnose
from rankmem_core.wording import GIB, MIB


def on_40_gib(others=(), **gib):
    figures = {f"{name}_bytes": int(value * GIB) for name, value in gib.items()}
    processes = tuple(OtherProcess(pid, int(used * GIB)) for pid, used in enumerate(others))
    return OomContext(total_bytes=40 * GIB, others=processes, **figures)


@pytest.mark.parametrize(
    ("cause", "figures"),
    [
        ("capacity", on_40_gib(requested=2, free=1, allocated=38, reserved=38.5)),
        ("capacity", on_40_gib(requested=1, free=0.1, allocated=37.5, reserved=39)),
        ("capacity", on_40_gib(requested=30, free=5, allocated=20, reserved=20, process=21, others=[14])),
        ("capacity", on_40_gib(requested=1, free=0, allocated=60, reserved=61)),
        ("fragmentation", on_40_gib(requested=4, free=1, allocated=25, reserved=38)),
        ("oversized_request", on_40_gib(requested=41, free=39, allocated=0, reserved=0)),
        ("fraction_cap", on_40_gib(requested=1, free=29, allocated=9.5, reserved=9.5, cap=10)),
        ("other_process", on_40_gib(requested=1, free=0.5, allocated=9, reserved=9, process=10, others=[29])),
        ("other_process", on_40_gib(requested=1, free=0.5, allocated=9, reserved=9, process=10)),
        ("non_torch", on_40_gib(requested=1, free=0.5, allocated=9, reserved=9, process=39)),
        ("stray_context", on_40_gib(requested=1, free=0.5, allocated=35, reserved=35, process=36, others=[0.5] * 7)),
        ("unknown", on_40_gib(requested=1, free=30, allocated=9, reserved=9)),
        ("unknown", OomContext()),
    ],
)
def test_causes(cause, figures):
    diagnosis = diagnose(figures)
    assert diagnosis.cause == cause
    assert diagnosis.advice


def test_under_a_cap_the_need_is_counted_from_the_cap():
    assert diagnose(on_40_gib(requested=3, free=30, allocated=9, reserved=9, cap=10)).needed_bytes == 2 * GIB


def test_raising_the_cap_is_not_advised_when_the_card_is_full_too():
    diagnosis = diagnose(on_40_gib(requested=9, free=3, allocated=36, reserved=36, cap=38))
    assert "cap" not in " ".join(diagnosis.advice)


def test_a_smaller_batch_is_not_advised_while_loading():
    diagnosis = diagnose(replace(on_40_gib(requested=2, free=1, allocated=38, reserved=38), phase="loading"))
    assert "batch" not in " ".join(diagnosis.advice)


@pytest.mark.parametrize(
    ("used_mib", "rows", "expected"),
    [
        ([20000, 20100, 19900], [], []),
        ([20000, 4], [], []),
        ([20000, 30000], [], [("imbalance", 1)]),
        ([22500, 20000, 20050, 20000], [], [("imbalance", 0)]),
        ([39000, 38900], [], [("near_full", 0), ("near_full", 1)]),
        ([20500, 20000], [(0, 1, 20000), (0, 2, 500), (1, 2, 20000)], [("stray_context", 0)]),
        ([20000, 20000], [(0, 1, 20000), (0, 2, 0), (1, 2, 20000)], []),
        ([9000, 1500], [(0, 1, 9000), (1, 1, 1500)], [("imbalance", 0)]),
        ([], [(0, 1, 9000), (0, 2, 500), (0, 3, 500)], [("stray_context", 0)]),
        ([10000], [(0, 1, 9000), (0, 2, 500), (0, 3, 500)], []),
    ],
)
def test_findings(used_mib, rows, expected):
    cards = [CardUse(index, "A100", used * MIB, 40 * GIB) for index, used in enumerate(used_mib)]
    processes = [ProcessUse(gpu, pid, "python", used * MIB) for gpu, pid, used in rows]
    assert [(finding.name, finding.gpu) for finding in find(cards, processes)] == expected


def test_unlike_cards_are_not_compared():
    assert find([CardUse(0, "big", 20 * GIB, 40 * GIB), CardUse(1, "small", 2 * GIB, 8 * GIB)], []) == []
