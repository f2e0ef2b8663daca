"""Can the certificates be used, and for how much longer?"""

import base64
import contextlib
import re
import socket
import ssl
import stat
import time
from collections.abc import Iterator
from datetime import datetime, timezone

from rankmem_cli.doctor.finding import Finding
from rankmem_client.members import Directory, Member
from rankmem_core.wording import duration
from rankmem_proto.address import Address, SetupError
from rankmem_proto.credentials import Tls
from rankmem_proto.trust import ClientTrust

HANDSHAKE_SECONDS = 3.0
NOTICE_SECONDS = 14 * 86400
NOTICE_SHARE_OF_LIFE = 0.2  # one that lives for a day is not always about to expire
_CHECK = "certificates"
_RENEW = "Renew it, as docs/security.md shows. The new files are picked up with no restart."
_PEM = re.compile(rb"-----BEGIN [A-Z0-9 ]*CERTIFICATE-----(.*?)-----END", re.DOTALL)
_VERSION_TAG, _UTC_TIME_TAG = 0xA0, 0x17


def check(trust: ClientTrust, listed: str | None) -> list[Finding]:
    tls = trust.tls
    if tls is None:
        return [Finding(_CHECK, "skipped", "no --tls-cert or --tls-ca was given")]
    try:
        pems = tls.current()
    except SetupError as error:
        return [Finding(_CHECK, "failed", str(error), "Mend the file, or make it anew as docs/security.md shows.")]
    findings = []
    if pems.cert:
        findings.append(_judge(str(tls.cert), *_validities(pems.cert)[0]))
    if pems.ca:  # an old CA may stay in the file beside its successor
        findings.append(_judge(str(tls.ca), *max(_validities(pems.ca), key=lambda validity: validity[1])))
    if tls.key and tls.key.stat().st_mode & stat.S_IROTH:
        findings.append(Finding(_CHECK, "warning", f"{tls.key} is readable by all", f"chmod o-r {tls.key}"))
    for member in Directory(Address.parse_list(listed)).members() if listed else ():
        if served := _served(member, tls):
            findings.append(_judge(f"the certificate of the collector at {member.key}", *_validity(served)))
    return findings


def _judge(name: str, start: float, end: float) -> Finding:
    now = time.time()
    if now < start:
        return Finding(_CHECK, "failed", f"{name} is valid only in {duration(start - now)}", "Check this node's clock.")
    if now > end:
        return Finding(_CHECK, "failed", f"{name} expired {duration(now - end)} ago", _RENEW)
    if end - now < min(NOTICE_SECONDS, NOTICE_SHARE_OF_LIFE * (end - start)):
        return Finding(_CHECK, "warning", f"{name} expires in {duration(end - now)}", _RENEW)
    return Finding(_CHECK, "ok", f"{name} is valid for {duration(end - now)}")


def _served(member: Member, tls: Tls) -> bytes | None:
    """Not verified, so that an expired one can be read. The collector's own check tells of any failure."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if member.address:
        with contextlib.suppress(OSError), socket.create_connection(member.address, HANDSHAKE_SECONDS) as plain:
            if tls.cert:
                context.load_cert_chain(tls.cert, tls.key)
            with context.wrap_socket(plain, server_hostname=member.name) as secured:
                return secured.getpeercert(binary_form=True)
    return None


def _validities(pem: bytes) -> list[tuple[float, float]]:
    return [_validity(base64.b64decode(text)) for text in _PEM.findall(pem)]


def _validity(der: bytes) -> tuple[float, float]:
    """The ssl module reads the dates only of a CA or of a peer that it has verified. RFC 5280, section 4.1."""
    _, certificate = next(_elements(der))
    _, signed = next(_elements(certificate))
    _serial, _algorithm, _issuer, validity, *_ = (content for tag, content in _elements(signed) if tag != _VERSION_TAG)
    start, end = (_seconds(tag, content.decode()) for tag, content in _elements(validity))
    return start, end


def _seconds(tag: int, text: str) -> float:
    century = ("19" if text >= "50" else "20") if tag == _UTC_TIME_TAG else ""
    return datetime.strptime(century + text, "%Y%m%d%H%M%SZ").replace(tzinfo=timezone.utc).timestamp()


def _elements(der: bytes) -> Iterator[tuple[int, bytes]]:
    while der:
        tag, length, start = der[0], der[1], 2
        if length & 0x80:  # the rest of the byte counts the bytes of the length
            start += length & 0x7F
            length = int.from_bytes(der[2:start], "big")
        yield tag, der[start : start + length]
        der = der[start + length :]
