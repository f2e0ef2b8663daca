"""The TOML file that `--config` names. Whatever is wrong with it is a ValueError that says what to write instead."""

import difflib
import math
import re
import sys
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rankmem_cli.options import NAME_LIMIT
from rankmem_cli.readers.decoding import UnreadableError, whole_text
from rankmem_collector.alerting.settings import RESERVED_LABELS, AlertSettings
from rankmem_core.alerts.thresholds import Thresholds

SIZE_LIMIT_BYTES = 1 << 20
_KINDS = {"thresholds": (dict, "a table"), "labels": (dict, "a table"), "alertmanagers": (list, "a list of URLs")}
_THRESHOLDS = {field.name: field.type for field in fields(Thresholds)}


def read(path: Path) -> AlertSettings:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with path.open("rb") as stream:
            document = tomllib.loads(re.sub(r"\r+\n?", "\n", whole_text(stream, SIZE_LIMIT_BYTES)))
    except (OSError, UnreadableError) as error:
        raise ValueError(getattr(error, "strerror", None) or str(error)) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"it is not TOML: {error}") from None
    for key, value in document.items():
        if key in _THRESHOLDS:
            raise ValueError(f"{key} belongs under [thresholds]")
        _check_known(key, _KINDS, "")
        if not isinstance(value, _KINDS[key][0]):
            raise ValueError(f"{key} must be {_KINDS[key][1]}")
    return AlertSettings(
        Thresholds(**{key: _threshold(key, value) for key, value in document.get("thresholds", {}).items()}),
        dict(checked_label(name, value) for name, value in document.get("labels", {}).items()),
        tuple(checked_url(url) for url in document.get("alertmanagers", ())),
    )


def checked_label(name: str, value: object) -> tuple[str, str]:
    if name == "alertmanagers":
        raise ValueError("alertmanagers belongs at the top of the file, before any table")
    if not re.fullmatch(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]{0,99}", name):
        raise ValueError(f"{name!r} is not a label's name: use letters, digits and _")
    if name in RESERVED_LABELS:
        raise ValueError(f"the label {name} is set by rankmem or Prometheus; choose another name")
    if not isinstance(value, str) or not 0 < len(value) <= NAME_LIMIT or not value.isprintable():
        raise ValueError(f"the label {name} must be text, of 1 to {NAME_LIMIT} printable characters")
    return name, value


def checked_url(url: object) -> str:
    try:
        parts = urlsplit(str(url))
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
    except ValueError:
        valid = False
    if not valid:  # not repeated, since it may hold a password
        raise ValueError("an Alertmanager's URL looks like http://127.0.0.1:9093")
    return str(url)


def _check_known(key: str, known: Collection[str], where: str) -> None:
    if key not in known:
        (nearest,) = difflib.get_close_matches(key, known, n=1, cutoff=0)
        raise ValueError(f"there is no key {key!r}{where}; the nearest is {nearest}")


def _threshold(key: str, value: Any) -> Any:
    if key in _KINDS:
        raise ValueError(f"{key} belongs at the top of the file, before any table")
    _check_known(key, _THRESHOLDS, " in [thresholds]")
    whole, share = _THRESHOLDS[key] is int, "share" in key
    wanted = "a whole number, 0 or more" if whole else "a number from 0 to 1" if share else "a number, 0 or more"
    is_number = type(value) in ((int,) if whole else (int, float)) and abs(value) < math.inf
    if not is_number or not 0 <= value <= (1 if share else 1e9):
        raise ValueError(f"{key} must be {wanted}, not {value!r}")
    if key == "lapse_seconds" and value < 1:
        raise ValueError("lapse_seconds must be 1 or more, or alerts would lapse before they arrive")
    return value
