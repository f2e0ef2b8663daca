"""Tokens and certificates. Their files are read again as they are used, so a renewal needs no restart."""

import contextlib
import fcntl
import logging
import math
import os
import re
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from rankmem_proto.address import SetupError

log = logging.getLogger(__name__)

REREAD_SECONDS = 1.0
FILE_LIMIT_BYTES = 4 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "latin_1"]
_TOKEN = re.compile(r"[!-~]{1,1024}")  # what both HTTP and gRPC can carry

Value = TypeVar("Value")


class _Reloading(Generic[Value]):
    """A value parsed from files, and again when they change. While they are missing or damaged, the last one stays."""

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
    """The file in UTF-8, with plain line ends and no padding, however it was saved."""
    from charset_normalizer import from_bytes  # 3 MiB, which a process with no credentials can do without

    try:
        with path.open("rb") as file:
            saved = file.read(FILE_LIMIT_BYTES)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    # With its defaults the library takes some random tokens for noise, or for Chinese.
    text = str(from_bytes(saved, cp_isolation=_ENCODINGS, threshold=math.inf).best() or "").replace("\0", "")
    return "".join(line.strip(" \t\x1a") + "\n" for line in text.splitlines()).encode()


class Tokens:
    """Tokens, one a line. A collector accepts any and a client sends the first, so they can be rotated with no gap."""

    def __init__(self, source: Path | str, variable: str = "the token") -> None:
        """`source` is a file, or else the text of an environment variable."""
        self._source = source
        self._name = str(source) if isinstance(source, Path) else variable
        self._files = _Reloading([source if isinstance(source, Path) else None], self._parse)

    def current(self) -> tuple[str, ...]:
        return self._files.current()

    def _parse(self, contents: list[bytes | None]) -> tuple[str, ...]:
        text = self._source if isinstance(self._source, str) else (contents[0] or b"").decode()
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

    def load_pair_into(self, context: ssl.SSLContext) -> None:
        """The ssl module reads only from paths, and cannot decode the files as they were saved."""
        if self.cert and self.key:
            with _as_path(self.cert) as cert, _as_path(self.key) as key:
                context.load_cert_chain(cert, key, password="")


@contextlib.contextmanager
def _as_path(content: bytes) -> Iterator[str]:
    """Through a pipe, so that no key is written to a disk."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, len(content))
            pipe.write(content)
        yield f"/proc/self/fd/{reading}"


class Tls:
    """The paths of a certificate, its key and a CA, and their current contents."""

    def __init__(self, cert: Path | None, key: Path | None, ca: Path | None) -> None:
        self.cert, self.key, self.ca = cert, key, ca
        self._files = _Reloading([cert, key, ca], self._parse)

    def current(self) -> Pems:
        """The same object until a file changes."""
        return self._files.current()

    def _parse(self, contents: list[bytes | None]) -> Pems:
        # grpcio takes anything and then fails each handshake, so the ssl module checks the files first.
        cert, key, ca = contents
        if (cert is None) != (key is None):
            raise SetupError("--tls-cert and --tls-key go together")
        kinds = (self.cert, cert, "CERTIFICATE"), (self.key, key, "PRIVATE KEY"), (self.ca, ca, "CERTIFICATE")
        for path, content, kind in kinds:
            if content is not None and f"{kind}-----".encode() not in content:
                raise SetupError(f"cannot use {path}: it holds no {kind.lower()} in PEM form")
        if key and b"ENCRYPTED" in key:
            raise SetupError(f"cannot use {self.key}: it has a passphrase; `openssl pkey` writes it without one")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_TICKET  # a resumed session would outlive its CA
        context.num_tickets = 0
        pems = Pems(cert, key, ca, context)
        try:
            pems.load_pair_into(context)
        except OSError:
            raise SetupError(f"cannot use {self.key}: it is not the key of {self.cert}, or one is damaged") from None
        if ca is not None:
            try:
                context.load_verify_locations(cadata=ca.decode("ascii", "ignore"))
            except ssl.SSLError:
                raise SetupError(f"cannot use {self.ca}: a certificate in it is damaged") from None
            context.verify_mode = ssl.CERT_OPTIONAL  # /healthz needs none, and a browser has a token instead
        return pems
