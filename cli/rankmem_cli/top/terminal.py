"""Takes over the terminal, reads keys, and gives it back as it was, however top ends."""

import contextlib
import os
import re
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from rankmem_cli.top.cells import encodable

_KEY = re.compile(r"\x1b[\[O][0-9;]*[@-~]|.", re.DOTALL)
_NAMES = {"\x1b": "escape", "\r": "enter", "\n": "enter", "\x7f": "backspace", "\b": "backspace"}
_ENDINGS = {"A": "up", "B": "down", "C": "right", "D": "left", "H": "home", "F": "end", "5~": "page_up"}
_ENDINGS |= {"6~": "page_down", "1~": "home", "7~": "home", "4~": "end", "8~": "end"}


def keys_in(typed: str) -> list[str]:
    return [_NAMES.get(key, key) if len(key) == 1 else _ENDINGS.get(key[2:], "") for key in _KEY.findall(typed)]


class Terminal:
    def __init__(self, console: Console) -> None:
        self._console, self._input = console, sys.stdin.fileno()
        self._as_it_was = termios.tcgetattr(self._input)
        self._drawn: list[str] = []
        self._wants_suspending = False

    @contextlib.contextmanager
    def taken(self) -> Iterator["Terminal"]:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        signal.signal(signal.SIGTSTP, self._note_suspending)
        signal.signal(signal.SIGWINCH, lambda number, frame: self._drawn.clear())
        try:
            self._take()
            yield self
        finally:
            with contextlib.suppress(OSError, termios.error):  # it may have hung up
                self._give_back()

    def keys(self, timeout_seconds: float) -> list[str]:
        if self._wants_suspending:
            self._suspend()
        if not select.select([self._input], [], [], timeout_seconds)[0]:
            return []
        with contextlib.suppress(OSError):
            if typed := os.read(self._input, 1024):
                return keys_in(typed.decode(errors="ignore"))
        raise SystemExit(128 + signal.SIGHUP)

    def draw(self, lines: Sequence[Text]) -> None:
        """Writes only the lines that have changed, to spare a slow link."""
        with self._console.capture() as captured:
            for each in lines:
                self._console.print(encodable(each, self._console.encoding), soft_wrap=True)
        before, self._drawn = self._drawn, captured.get().split("\n")[: len(lines)]
        changed = ((row, text) for row, text in enumerate(self._drawn) if before[row : row + 1] != [text])
        self._console.file.write("".join(f"\x1b[{row + 1};1H\x1b[2K{text}" for row, text in changed))
        self._console.file.flush()

    def _take(self) -> None:
        tty.setcbreak(self._input, termios.TCSANOW)
        self._console.set_alt_screen(True)
        self._console.show_cursor(False)
        self._drawn = []

    def _give_back(self) -> None:
        self._console.show_cursor(True)
        self._console.set_alt_screen(False)
        termios.tcsetattr(self._input, termios.TCSADRAIN, self._as_it_was)

    def _note_suspending(self, number: int, frame: object) -> None:
        self._wants_suspending = True  # done between two frames

    def _suspend(self) -> None:
        self._wants_suspending = False
        self._give_back()
        os.kill(os.getpid(), signal.SIGSTOP)
        self._take()
