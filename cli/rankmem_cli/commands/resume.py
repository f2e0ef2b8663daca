"""`rankmem resume`: the agent reads the cards again."""

import click

from rankmem_cli import daemon, options
from rankmem_cli.views.plain import printable
from rankmem_core.wording import count
from rankmem_proto.address import SetupError


@click.command()
@options.agent_socket()
def resume(socket_path: str) -> None:
    """Let a paused agent read the cards again."""
    daemon.quieten_grpc()
    from rankmem_client.client import ask_agent
    from rankmem_proto.v1.machine_pb2 import NVML_STATE_OK

    cards = ask_agent(socket_path, "Resume").cards
    if cards.state != NVML_STATE_OK:
        raise SetupError(f"the agent has resumed, but has no figures from NVML ({cards.error}); try `rankmem doctor`")
    click.echo(
        printable(f"The agent is reading {count(len(cards.cards), 'card')}{cards.error and f' ({cards.error})'}.")
    )
