"""Where things listen."""

import ipaddress
import socket
from typing import NamedTuple


class SetupError(Exception):
    """A service cannot start. The message is one line that names the cause."""


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        if host.startswith("[") and host.endswith("]"):
            host = host[1:-1]
        elif ":" in host or "/" in host:
            host = ""
        if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
            raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:19470 or [::1]:19470")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_SOCKET = "/run/rankmem/agent.sock"
DEFAULT_GRPC = Address("127.0.0.1", 19470)
DEFAULT_HTTP = Address("127.0.0.1", 19471)
ANY_LOCAL_PORT = Address("127.0.0.1", 0)


def listening_socket(address: Address, *, beyond_loopback: bool) -> socket.socket:
    try:
        family, _, _, _, target = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        if not beyond_loopback and not ipaddress.ip_address(target[0]).is_loopback:
            raise SetupError(f"{address} would be open to other machines with no authentication; --insecure allows it")
        return socket.create_server(target, family=family, backlog=1024)
    except UnicodeError:
        raise SetupError(f"cannot listen on {address}: not a host name") from None
    except OSError as error:
        reason = (error.strerror or str(error)).split(" (while")[0]
        raise SetupError(f"cannot listen on {address}: {reason}") from None
