"""What rankmem adds to the start of a Python, beside one that does not have it."""

import random
import shutil
import statistics
import sysconfig
import time
import venv
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import ROOT
from benchmarks.machine import simulated_host
from benchmarks.table import Row, spread
from support.host import RANKMEM, Host

PART = "Start-up"
ROUNDS = 5
# The monotonic clock is the machine's, so one process can subtract another's reading.
JOB = ("-c", "import time; print(time.monotonic())")

Timing = tuple[float, float]  # seconds until the job's first line, and until the command has ended


def measure(quick: bool) -> Iterator[Row]:
    rounds, starts, runs = (1, 1, 1) if quick else (ROUNDS, 100, 2)
    with simulated_host() as host:
        bare, installed = _python(host.folder / "without"), _python(host.folder / "with-it", with_probe=True)

        def beside_bare(repeats: int, *command: object, **env: str) -> list[tuple[Timing, Timing]]:
            return [
                _in_turns(repeats, lambda: _time(host, command, env), lambda: _time(host, (bare,), {}))
                for _ in range(rounds)
            ]

        yield _row("Installed, not attached", 0.5, beside_bare(starts, installed))
        yield _row("Attached", 10, beside_bare(starts // 2 or 1, installed, RANKMEM_ATTACH="1"))
        alone = beside_bare(runs, RANKMEM, "run", "--", bare)
        yield _row("`rankmem run`, with its own agent and collector (simulated)", 500, alone)
        yield _row("The same, to its end, with a job that does nothing", None, alone, moment=1)
        host.agent(host.collector())
        yield _row("`rankmem run`, with the node's agent", 500, beside_bare(runs, RANKMEM, "run", "--", bare))


def _python(folder: Path, *, with_probe: bool = False) -> Path:
    """An environment with nothing in it, or with only the part of rankmem's wheel that a starting Python meets."""
    venv.create(folder, symlinks=True)
    if with_probe:
        packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
        shutil.copytree(ROOT / "probe/rankmem", packages / "rankmem")
        shutil.copy(ROOT / "probe/rankmem.pth", packages)
    return folder / "bin/python"


def _time(host: Host, command: tuple[object, ...], env: dict[str, str]) -> Timing:
    began = time.monotonic()
    result = host.finish(*command, *JOB, env=env, timeout=None)  # with a limit, subprocess would poll for the end
    ended = time.monotonic()
    assert result.returncode == 0 and "unwatched" not in result.stderr, result.stderr
    return float(result.stdout) - began, ended - began


def _in_turns(repeats: int, *variants: Callable[[], Timing]) -> tuple[Timing, ...]:
    """Each variant's medians. In strict turns each would keep landing on its own core, and cores differ in speed."""
    timings: dict[Callable[[], Timing], list[Timing]] = {variant: [] for variant in variants}
    for variant in random.sample(variants * repeats, k=len(variants) * repeats):
        timings[variant].append(variant())
    return tuple(tuple(map(statistics.median, zip(*own, strict=True))) for own in timings.values())


def _row(what: str, limit_ms: float | None, rounds: list[tuple[Timing, Timing]], moment: int = 0) -> Row:
    added_ms = [(ours[moment] - bare[moment]) * 1e3 for ours, bare in rounds]
    beside = f"bare Python {spread((bare[moment] * 1e3 for _, bare in rounds), 'ms')}"
    if limit_ms is None:
        return Row(PART, what, "", spread(added_ms, "ms"), beside)
    return Row(PART, what, f"≤ {limit_ms} ms", spread(added_ms, "ms"), beside, statistics.median(added_ms) <= limit_ms)
