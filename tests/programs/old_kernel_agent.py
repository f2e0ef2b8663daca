"""`rankmem`, as on Linux before 6.15, where a pidfd does not tell how its process ended."""

from unittest import mock

from rankmem_cli import daemon
from rankmem_cli.main import main

daemon.quieten_grpc()
with mock.patch("rankmem_agent.ranks.exits._PIDFD_GET_INFO", 0):  # a request that the kernel refuses
    main()
