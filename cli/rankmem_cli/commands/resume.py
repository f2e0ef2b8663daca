"""`rankmem resume`: the agent reads the GPUs again."""

import click

from rankmem_cli import daemon, options
from rankmem_cli.views.plain import printable
from rankmem_core.wording import count
from rankmem_proto.address import SetupError


@click.command()
@options.agent_socket()
def resume(socket_path: str) -> None:
    """Let a paused agent read the GPUs again."""
    daemon.quieten_grpc()
    from rankmem_client.client import ask_agent
    from rankmem_proto.v1.machine_pb2 import NVML_STATE_OK

    gpus = ask_agent(socket_path, "Resume").cards
    if gpus.state != NVML_STATE_OK:
        raise SetupError(f"the agent has resumed, but has no figures from NVML ({gpus.error}); try `rankmem doctor`")
    click.echo(printable(f"The agent is reading {count(len(gpus.cards), 'GPU')}{gpus.error and f' ({gpus.error})'}."))
