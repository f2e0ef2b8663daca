"""`rankmem collector`: joins the nodes' reports into jobs."""

import logging

import click

from rankmem_cli import daemon, options
from rankmem_cli.alert_options import alert_flags
from rankmem_cli.history_options import check_folder, history_flags
from rankmem_cli.trust_options import server_flags
from rankmem_collector.alerting.settings import AlertSettings
from rankmem_collector.history.settings import HistorySettings
from rankmem_collector.state.limits import Limits
from rankmem_proto.address import DEFAULT_GRPC, DEFAULT_HTTP, Address
from rankmem_proto.trust import ServerTrust

log = logging.getLogger(__name__)

_LIMIT = click.IntRange(1, 10**12)


@click.command()
@options.flag("--listen", type=options.ADDRESS, default=str(DEFAULT_GRPC), show_default=True, help="gRPC, for agents.")
@options.flag("--http", type=options.ADDRESS, default=str(DEFAULT_HTTP), show_default=True, help="For /metrics.")
@alert_flags
@history_flags
@server_flags
@options.flag(
    "--max-jobs", type=_LIMIT, metavar="N", default=Limits.jobs, show_default=True, help="The most live jobs."
)
@options.flag(
    "--max-series", type=_LIMIT, metavar="N", default=Limits.series, show_default=True, help="The most series."
)
def collector(
    listen: Address,
    http: Address,
    alerts: AlertSettings,
    history: HistorySettings | None,
    server_trust: ServerTrust,
    max_jobs: int,
    max_series: int,
) -> None:
    """Join the agents' reports into jobs; serve metrics and alerts."""
    if server_trust.reader_tokens and not (server_trust.agent_tokens or server_trust.checks_certificates):
        raise click.UsageError(
            "with a token for readers alone no agent could report; add --agent-token-file or --tls-ca"
        )
    daemon.quieten_grpc()
    from rankmem_collector.service import CollectorSettings, running_collector

    async def work() -> None:
        settings = CollectorSettings(listen, http, server_trust, alerts, history, Limits(max_jobs, max_series))
        async with running_collector(settings) as running:
            log.info("taking reports on %s; metrics are at %s/metrics", running.target, running.http_url)
            await daemon.supervised()

    check_folder(history)
    daemon.serve(work())
