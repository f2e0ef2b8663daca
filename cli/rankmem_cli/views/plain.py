"""Makes text from a log or a process safe to show in a terminal."""


def printable(text: str) -> str:
    """The text on one line, with control codes, bidi overrides and lone surrogates spelled out as escapes."""
    return text if text.isprintable() else "".join(map(_visible, text))


def _visible(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() else character.encode("unicode_escape").decode("ascii")
