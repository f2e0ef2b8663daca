"""What a benchmark yields, and how it is printed."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

HEADER = "| Part | Measure | Target | Result | Beside it | Met |\n| --- | --- | --- | --- | --- | --- |"


@dataclass(frozen=True)
class Row:
    """One figure. `beside` is a peer's or a baseline's from the same run. With no target, `met` is None."""

    part: str
    measure: str
    target: str
    result: str
    beside: str = ""
    met: bool | None = None

    def markdown(self) -> str:
        verdict = {True: "yes", False: "**no**", None: ""}[self.met if self.met is None else bool(self.met)]
        return f"| {' | '.join((self.part, self.measure, self.target, self.result, self.beside, verdict))} |"


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2 if abs(value) >= 0.1 else 3
    return f"{value:,.{decimals}f}"


def spread(values: Iterable[float], unit: str) -> str:
    """The median and the range, as in `1.20 ms (1.10 to 1.50)`. The values are already in that unit."""
    ordered = sorted(values)
    median = f"{figure(statistics.median(ordered))}{'' if unit[:1] in ('', '%', '×') else ' '}{unit}"
    return median if len(ordered) == 1 else f"{median} ({figure(ordered[0])} to {figure(ordered[-1])})"
