"""`rankmem`, for an agent that holds a rank at its OOM until NVML has been read, however slow the machine is."""

from unittest import mock

from rankmem_cli import daemon
from rankmem_cli.main import main

daemon.quieten_grpc()
with (
    mock.patch("rankmem_agent.ranks.service.ACK_HOLD_SECONDS", 60),
    mock.patch.multiple("rankmem_agent.gpu.gpus", READ_WAIT_SECONDS=60, LONGEST_READ_WAIT_SECONDS=60),
):
    main()
