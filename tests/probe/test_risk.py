from support.host import PYTHON

HEARS = """
import threading, rankmem
from rankmem import _risk

for notice_id in ("warning", "", "warning", "critical", "warning"):
    _risk.receive(notice_id, rankmem.Risk(notice_id, "leak", 0, 30, "soon") if notice_id else None, True)
    for thread in threading.enumerate()[1:]:
        thread.join()
    print(rankmem.at_risk())
"""


def test_a_warning_that_is_withdrawn_and_given_again_is_printed_once(bare_host):
    result = bare_host.finish(PYTHON, "-c", HEARS)
    assert result.stdout.split() == ["True", "False", "True", "True", "True"]
    assert result.stderr.splitlines() == ["rankmem: warning: soon", "rankmem: critical: soon"]
