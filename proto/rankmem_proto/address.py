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

    @classmethod
    def parse_list(cls, text: str) -> tuple["Address", ...]:
        return tuple(dict.fromkeys(map(cls.parse, text.strip().removesuffix(",").split(","))))

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """None if the host is a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        """Names are not looked up, since any name but localhost may later point to another machine."""
        return self.ip.is_loopback if self.ip else self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_SOCKET = "/run/rankmem/agent.sock"
DEFAULT_GRPC = Address("127.0.0.1", 19470)
DEFAULT_HTTP = Address("127.0.0.1", 19471)
ANY_LOCAL_PORT = Address("127.0.0.1", 0)


def look_up(host: str) -> list[str]:
    """A name's addresses in one family, IPv4 if it has any, so that a machine with both counts once."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return sorted({str(each[4][0]) for each in [each for each in found if each[0] == socket.AF_INET] or found})


def listening_socket(address: Address, *, beyond_loopback: bool) -> socket.socket:
    try:
        bound = address if address.ip else Address(look_up(address.host)[0], address.port)
        if not beyond_loopback and not bound.is_loopback:
            raise SetupError(
                f"{address} would be open to other machines; that needs --tls-cert and --tls-key, "
                "with --tls-ca or tokens, or else --insecure"
            )
        family, _, _, _, target = socket.getaddrinfo(*bound, type=socket.SOCK_STREAM)[0]
        return socket.create_server(target, family=family, backlog=1024)
    except UnicodeError:
        raise SetupError(f"cannot listen on {address}: not a host name") from None
    except OSError as error:
        reason = (error.strerror or str(error)).split(" (while")[0]
        raise SetupError(f"cannot listen on {address}: {reason}") from None
