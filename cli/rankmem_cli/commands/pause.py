"""`rankmem pause`: the agent lets go of the GPUs."""

import click

from rankmem_cli import daemon, options


@click.command(short_help="Make the agent let go of the GPUs, for maintenance.")
@options.agent_socket()
def pause(socket_path: str) -> None:
    """Make the agent let go of the GPUs, for a reset or a driver upgrade.

    Ranks are still reported. It lasts until `rankmem resume`, or until the agent restarts.
    """
    daemon.quieten_grpc()
    from rankmem_client.client import ask_agent

    ask_agent(socket_path, "Pause")
    click.echo("The agent has let go of the GPUs, until `rankmem resume` or its next start.")
