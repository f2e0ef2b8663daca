"""Tokens and certificates. Their files are read again as they are used, so a renewal needs no restart."""

import codecs
import logging
import math
import os
import re
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from rankmem_proto.address import SetupError

log = logging.getLogger(__name__)

REREAD_SECONDS = 1.0
FILE_LIMIT_BYTES = 4 << 20
_TOKEN = re.compile(r"[!-~]{1,1024}")  # what both HTTP and gRPC can carry

Value = TypeVar("Value")


class _Renewed(Generic[Value]):
    """What some files hold. While they are missing or half written, the last good value stands."""

    def __init__(self, paths: list[Path | None], parse: Callable[[list[bytes | None]], Value]) -> None:
        self._paths, self._parse = paths, parse
        self._value: Value | None = None
        self._contents: list[bytes | None] = []
        self._read_at = -math.inf
        self._problem = ""

    def current(self) -> Value:
        """Only the first reading can fail, with SetupError."""
        if self._value is None:
            self._contents = self._read()
            self._value = self._parse(self._contents)
        elif time.monotonic() - self._read_at >= REREAD_SECONDS:
            self._renew()
        return self._value

    def _renew(self) -> None:
        if not all(os.path.isfile(path) for path in self._paths if path):
            return  # being replaced, or a pipe, which can be read only once
        try:
            if (contents := self._read()) != self._contents:
                self._value, self._contents = self._parse(contents), contents
                log.info("took up the renewed %s", ", ".join(str(path) for path in self._paths if path))
            self._problem = ""
        except SetupError as error:
            if self._problem != str(error):
                log.warning("%s; going on with the one before", error)
            self._problem = str(error)

    def _read(self) -> list[bytes | None]:
        self._read_at = time.monotonic()
        return [_content(path) if path else None for path in self._paths]


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(FILE_LIMIT_BYTES)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes
        return content.decode("utf-16", "replace").encode()
    return content.removeprefix(codecs.BOM_UTF8)


class Tokens:
    """One a line. A collector takes any of them and a client sends the first, so they can be changed with no gap."""

    def __init__(self, source: Path | str, variable: str = "the token") -> None:
        """`source` is a file, or else the text of an environment variable."""
        self._source = source
        self._name = str(source) if isinstance(source, Path) else variable
        self._renewed = _Renewed([source if isinstance(source, Path) else None], self._parse)

    def current(self) -> tuple[str, ...]:
        return self._renewed.current()

    def _parse(self, contents: list[bytes | None]) -> tuple[str, ...]:
        text = self._source if isinstance(self._source, str) else (contents[0] or b"").decode(errors="replace")
        tokens = tuple(filter(None, map(str.strip, text.splitlines())))
        if not tokens or not all(map(_TOKEN.fullmatch, tokens)):
            fault = "a token is one word of ASCII on a line of its own" if tokens else "it is empty"
            raise SetupError(f"cannot use {self._name}: {fault}; `openssl rand -hex 32` makes one")
        return tokens


@dataclass(frozen=True)
class Pems:
    cert: bytes | None
    key: bytes | None = field(repr=False)
    ca: bytes | None
    server_context: ssl.SSLContext  # the same three, for HTTP


class Tls:
    def __init__(self, cert: Path | None, key: Path | None, ca: Path | None) -> None:
        self.cert, self.key, self.ca = cert, key, ca
        self._renewed = _Renewed([cert, key, ca], self._parse)

    def current(self) -> Pems:
        """The same object until a file changes."""
        return self._renewed.current()

    def _parse(self, contents: list[bytes | None]) -> Pems:
        # grpcio takes anything and then fails each handshake, so the ssl module looks first.
        cert, key, ca = contents
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_TICKET  # a resumed session would outlive its CA
        context.num_tickets = 0
        if (cert is None) != (key is None):
            raise SetupError("--tls-cert and --tls-key go together")
        if self.cert:
            self._load_pair(context, self.cert, cert or b"", key or b"")
        if ca is not None:
            try:
                context.load_verify_locations(cadata=_pem(self.ca, ca, "CERTIFICATE").decode("ascii", "ignore"))
            except ssl.SSLError:
                raise SetupError(f"cannot use {self.ca}: a certificate in it is damaged") from None
            context.verify_mode = ssl.CERT_OPTIONAL  # /healthz needs none, and a browser has a token instead
        return Pems(cert, key, ca, context)

    def _load_pair(self, context: ssl.SSLContext, path: Path, cert: bytes, key: bytes) -> None:
        _pem(path, cert, "CERTIFICATE")
        if b"ENCRYPTED" in _pem(self.key, key, "PRIVATE KEY"):
            raise SetupError(f"cannot use {self.key}: it has a passphrase; `openssl pkey` writes it without one")
        try:
            context.load_cert_chain(path, self.key, password="")
        except OSError:
            raise SetupError(f"cannot use {self.key}: it is not the key of {path}, or one of them is damaged") from None


def _pem(path: Path | None, content: bytes, kind: str) -> bytes:
    if f"{kind}-----".encode() not in content:
        raise SetupError(f"cannot use {path}: it holds no {kind.lower()} in PEM form")
    return content
