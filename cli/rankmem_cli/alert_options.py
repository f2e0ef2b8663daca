"""The flags of the commands that can run a collector and so raise alerts."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from rankmem_cli import options, settings_file
from rankmem_collector.alerting.settings import AlertSettings


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not NAME=VALUE")
    return settings_file.checked_label(name, value)


def alert_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command one argument for them all, `alerts`."""

    @options.flag("--config", type=options.PATH, metavar="FILE", help="Thresholds, labels and Alertmanagers, in TOML.")
    @options.flag(
        "--alertmanager",
        type=options.Parsed("URL", settings_file.checked_url),
        multiple=True,
        help="Push alerts there; give every peer.",
    )
    @options.flag("--label", type=options.Parsed("NAME=VALUE", _label), multiple=True, help="A label for every alert.")
    @functools.wraps(command)
    def with_alerts(
        *, config: Path | None, alertmanager: tuple[str, ...], label: tuple[tuple[str, str], ...], **others: Any
    ) -> None:
        try:
            alerts = settings_file.read(config) if config else AlertSettings()
        except ValueError as error:
            raise click.ClickException(f"cannot use {config}: {error}") from None
        peers = tuple(dict.fromkeys(alertmanager or alerts.alertmanagers))
        command(alerts=replace(alerts, alertmanagers=peers, labels={**alerts.labels, **dict(label)}), **others)

    return with_alerts
