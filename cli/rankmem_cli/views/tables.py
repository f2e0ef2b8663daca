"""What the views of past jobs share."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from rankmem_cli.views.plain import printable
from rankmem_collector.analysis.wording import size

PIPED_WIDTH = 500  # no name is folded where a script may read it


def text(value: object, style: str = "") -> Text:
    encoding = sys.stdout.encoding or "utf-8"
    shown = "-" if value is None else printable(str(value))
    return Text(shown.encode(encoding, "backslashreplace").decode(encoding), style)


def size_or_none(size_bytes: int | None) -> str | None:
    return None if size_bytes is None else size(size_bytes)


def table(titles: Sequence[str], rows: Iterable[Sequence[object]], *, words: int = 1) -> Table:
    """The first `words` columns are set left, and the figures after them right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(titles):
        result.add_column(text(title), justify="left" if index < words else "right", overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return result


def show(parts: Iterable[RenderableType]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    for part in parts:
        console.print(part)
