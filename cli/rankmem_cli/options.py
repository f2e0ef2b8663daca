"""Flags that several commands share. Every flag is also a RANKMEM_* variable."""

import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from rankmem_proto.address import Address, SetupError

Command = TypeVar("Command", bound=Callable[..., Any])
NAME_LIMIT = 200


def _name(text: str) -> str:
    if not 0 < len(text) <= NAME_LIMIT or not text.isprintable():
        raise ValueError(f"it must be 1 to {NAME_LIMIT} printable characters")
    return text


def _addresses(text: str) -> str:
    return ",".join(map(str, Address.parse_list(text)))


# click turns a ValueError from any of these into a usage error.
ADDRESS, ADDRESSES, NAME, PATH = Address.parse, _addresses, _name, click.Path(path_type=Path, readable=False)
_METAVARS: dict[object, str] = {ADDRESS: "HOST:PORT", ADDRESSES: "HOST:PORT,...", NAME: "NAME"}


def flag(name: str, *aliases: str, **settings: Any) -> Callable[[Command], Command]:
    variable = "RANKMEM_" + name.removeprefix("--").replace("-", "_").upper()
    settings.setdefault("metavar", _METAVARS.get(settings.get("type")))
    return click.option(name, *aliases, envvar=variable, show_envvar=True, **settings)


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "rankmem")


report = flag(
    "--report", type=PATH, metavar="FILE", help="Also write the result there: JSON, or a page if FILE ends in .html."
)
node = flag("--node", type=NAME, default=socket.gethostname, help="The node's name.  [default: the host name]")
data_dir = flag(
    "--data-dir",
    type=PATH,
    metavar="DIR",
    default=_default_data_dir,
    help="Where it keeps its files.  [default: ~/.local/state/rankmem]",
)


def writable_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise SetupError(f"cannot write in {folder}: {reason}; choose another with --data-dir") from None
    return folder
