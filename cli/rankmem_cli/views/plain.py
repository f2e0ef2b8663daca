"""Makes text from a log or a process safe to show in a terminal."""

import contextlib

import click


def say(text: str) -> None:
    """One line on standard error, whose reader may have gone."""
    with contextlib.suppress(OSError):
        click.echo(f"rankmem: {printable(text)}", err=True)


def printable(text: str) -> str:
    """The text on one line, with control codes, bidi overrides and lone surrogates spelled out as escapes."""
    return text if text.isprintable() else "".join(map(_visible, text))


def encodable(text: str, encoding: str | None) -> str:
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


def _visible(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() else character.encode("unicode_escape").decode("ascii")
