"""The pieces of a line: bars, levels and columns. Each reads the same with no colour, and in ASCII."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.text import Text

from rankmem_cli.views.plain import printable
from rankmem_core.report.stack import PARTS
from rankmem_core.wording import duration, size

LEVEL_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "cyan", "unknown": "dim", "ok": "green"}
_SIGNS = {"critical": "◆", "warning": "▲", "info": "●", "unknown": "?", "ok": "✓"}
_ASCII = str.maketrans("▇▒·▓░◆▲●✓…─↑↓›", "#+.x-!^*=~-^v>")
_NAMES = list(PARTS)
_NEEDED = _NAMES[: _NAMES.index("cached_bytes")]
_NEIGHBOURS = ["stray_bytes", "sibling_bytes", "other_bytes"]
_OVERHEAD = [name for name in _NAMES[_NAMES.index("free_bytes") + 1 :] if name not in _NEIGHBOURS]
_BANDS = (
    ("▇", "blue", "peak", _NEEDED),
    ("▒", "cyan", "cached", ["cached_bytes"]),
    ("·", "dim", "free", ["free_bytes"]),
    ("▓", "yellow", "other processes", _NEIGHBOURS),
    ("░", "", "non-torch, driver, cap", _OVERHEAD),
)


@dataclass(frozen=True)
class Column:
    title: str
    width: int  # 0 leaves it out
    is_figure: bool = False


def plain_cell(value: object, style: str = "") -> Text:
    return Text("-" if value is None else printable(str(value)), style)


def size_cell(size_bytes: int | None) -> Text:
    return plain_cell(None if size_bytes is None else size(size_bytes))


def time_left(eta_seconds: float | None, level: str | None) -> Text:
    return Text("" if eta_seconds is None else duration(eta_seconds), LEVEL_STYLES.get(level or "", ""))


def badge(level: str, label: str) -> Text:
    return plain_cell(f"{_SIGNS.get(level, '?')} {label}", LEVEL_STYLES.get(level, ""))


def bar(stack: Mapping[str, int], width: int, whole_bytes: int | None = None) -> Text:
    whole_bytes = whole_bytes or sum(stack.values())
    result, so_far_bytes = Text(), 0
    for glyph, style, _, names in _BANDS if whole_bytes else ():
        so_far_bytes += sum(stack.get(name, 0) for name in names)
        result.append(glyph * (round(width * so_far_bytes / whole_bytes) - len(result)), style)
    return result


def legend() -> Text:
    return Text("  ").join(Text.assemble((glyph, style), (f" {title}", "dim")) for glyph, style, title, _ in _BANDS)


def line(columns: Sequence[Column], cells: Sequence[Text], *, is_chosen: bool = False) -> Text:
    result = Text("›" if is_chosen else " ", "bold" if is_chosen else "")
    for column, cell in zip(columns, cells, strict=True):
        if column.width:
            cell.truncate(column.width, overflow="ellipsis")
            cell.align("right" if column.is_figure else "left", column.width)
            result.append_text(cell).append(" ")
    result.rstrip()
    return result


def titles(columns: Sequence[Column]) -> Text:
    result = line(columns, [Text(column.title) for column in columns])
    result.stylize("dim")
    return result


def wrapped(text: str, width: int, most: int | None = None, style: str = "") -> list[Text]:
    lines = textwrap.wrap(printable(text), max(width, 10), max_lines=most, placeholder=" …")
    return [Text(each, style) for each in lines]


def encodable(text: Text, encoding: str) -> Text:
    """One character for one, so that styles and columns stay in place."""
    plain = text.plain if encoding.startswith("utf") else text.plain.translate(_ASCII)
    text.plain = plain.encode(encoding, "replace").decode(encoding)
    return text
