"""Text and tables for the views, and their printing."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from rankmem_cli.views.plain import encodable, printable
from rankmem_core.wording import size

LOG_WIDTH = 120
_UNFOLDED_WIDTH = 500  # no name is folded where a script may read it
_ASCII = str.maketrans("█×", "#x")


def text(value: object, style: str = "") -> Text:
    """Escaped before it is laid out, so that columns stay in line."""
    encoding = sys.stdout.encoding if sys.stdout else None
    return Text(encodable("-" if value is None else printable(str(value)), encoding), style)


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


def show(parts: Iterable[RenderableType], *, stderr: bool = False, piped_width: int = _UNFOLDED_WIDTH) -> None:
    console = Console(stderr=stderr, highlight=False)
    if not console.is_terminal:
        console.width = piped_width
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    shown = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())  # rich pads every cell
    console.file.write(encodable(shown.translate(_ASCII) if console.options.ascii_only else shown, console.encoding))
    console.file.flush()
