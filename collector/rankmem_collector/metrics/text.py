"""Prometheus's text format. prometheus-client takes seconds over a large fleet, since it spells each label afresh."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from rankmem_collector.metrics.catalogue import HELP

Block = dict[str, bytes]  # the lines of some series, by their metric


def labels(**values: object) -> str:
    """Several results can be joined with +. An unknown or empty label is left out."""
    return "".join(f'{name}="{_escaped(value)}",' for name, value in values.items() if value not in (None, ""))


def _escaped(value: object) -> str:
    return str(value).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


class Lines:
    """Leaves out unknown values and repeated series, either of which would spoil the whole scrape."""

    def __init__(self) -> None:
        self._series: dict[str, dict[str, float]] = defaultdict(dict)

    def add(self, name: str, spelled_labels: str, value: float | None) -> None:
        if value is not None:
            self._series[name][spelled_labels] = value

    def block(self) -> Block:
        return {
            name: "".join([f"rankmem_{name}{{{spelled[:-1]}}} {value}\n" for spelled, value in series.items()]).encode()
            for name, series in self._series.items()
        }


def families(blocks: Iterable[Block]) -> Iterator[bytes]:
    """The format wants all of a metric's lines together."""
    gathered: dict[str, list[bytes]] = defaultdict(list)
    for block in blocks:
        for name, lines in block.items():
            gathered[name].append(lines)
    for name, pieces in gathered.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        yield b"".join([f"# HELP rankmem_{name} {HELP[name]}\n# TYPE rankmem_{name} {kind}\n".encode(), *pieces])
