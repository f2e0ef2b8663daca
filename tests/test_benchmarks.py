"""The benchmarks still run. Nothing here judges their figures."""

import re
import subprocess

import pytest

from support.host import PYTHON, TESTS

HELPERS_AND_BENCHMARKS = sorted((TESTS.parent / "benchmarks").glob("[a-z]*.py"))
NAMES = [path.stem for path in HELPERS_AND_BENCHMARKS if "\ndef measure(" in path.read_text()]


def benchmarks(*arguments):
    return subprocess.run([PYTHON, "-m", "benchmarks", *arguments], cwd=TESTS.parent, capture_output=True, text=True)


@pytest.mark.parametrize("name", NAMES)
def test_each_benchmark_prints_rows_of_figures(name):
    result = benchmarks(name, "--quick")

    assert result.returncode == 0, result.stderr
    hardware, _, header, _, *rows = result.stdout.splitlines()
    assert "cores of" in hardware
    assert rows
    for row in rows:
        _, _, _, _, figure, beside, _, _ = row.split("|")
        assert re.search(r"\d", figure + beside), f"{header}\n{row}"


def test_an_unknown_name_is_answered_with_the_known_ones():
    result = benchmarks("nonesuch")

    assert result.returncode == 2
    assert result.stderr.endswith(f"no benchmark is named 'nonesuch'; there are {', '.join(NAMES)}\n")
