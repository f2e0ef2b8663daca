import pytest

from rankmem_core.alerts.findings import GpuUse, ProcessUse, find
from rankmem_core.wording import GIB, MIB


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
    gpus = [GpuUse(index, "A100", used * MIB, 40 * GIB) for index, used in enumerate(used_mib)]
    processes = [ProcessUse(gpu, pid, "python", used * MIB) for gpu, pid, used in rows]
    assert [(finding.name, finding.gpu) for finding in find(gpus, processes)] == expected


def test_unlike_gpus_are_not_compared():
    assert find([GpuUse(0, "big", 20 * GIB, 40 * GIB), GpuUse(1, "small", 2 * GIB, 8 * GIB)], []) == []
