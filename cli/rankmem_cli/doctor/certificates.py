"""Can the certificates be used, and for how much longer?"""

import contextlib
import socket
import ssl
import stat
import time
from collections.abc import Callable
from pathlib import Path

from cryptography.x509 import Certificate, load_der_x509_certificate, load_pem_x509_certificates

from rankmem_cli.doctor.finding import Finding
from rankmem_client.members import Directory, Member
from rankmem_core.wording import duration
from rankmem_proto.address import Address, SetupError
from rankmem_proto.credentials import Pems
from rankmem_proto.trust import ClientTrust

HANDSHAKE_SECONDS = 3.0
NOTICE_SECONDS = 14 * 86400
NOTICE_SHARE_OF_LIFE = 0.2  # or a certificate that is renewed daily would always be about to expire
_CHECK = "certificates"
_RENEW = "Renew it, as docs/security.md shows. The new files are picked up with no restart."


def check(trust: ClientTrust, listed: str | None) -> list[Finding]:
    tls = trust.tls
    if tls is None:
        return [Finding(_CHECK, "skipped", "no --tls-cert or --tls-ca was given")]
    try:
        pems = tls.current()
    except SetupError as error:
        return [Finding(_CHECK, "failed", str(error), "Mend the file, or make it anew as docs/security.md shows.")]
    findings = []
    if pems.cert:  # a chain starts with its holder's own certificate
        findings.append(_judge_file(tls.cert, pems.cert, lambda chain: chain[0]))
    if pems.ca:  # an old CA may stay in the file beside its successor
        findings.append(_judge_file(tls.ca, pems.ca, lambda cas: max(cas, key=lambda ca: ca.not_valid_after_utc)))
    if tls.key and tls.key.stat().st_mode & stat.S_IROTH:
        findings.append(Finding(_CHECK, "warning", f"{tls.key} is readable by all", f"chmod o-r {tls.key}"))
    for member in Directory(Address.parse_list(listed)).members() if listed else ():
        if served := _served(member, pems):
            findings.append(_judge(f"the certificate of the collector at {member.key}", served))
    return findings


def _judge_file(path: Path | None, pem: bytes, choose: Callable[[list[Certificate]], Certificate]) -> Finding:
    try:
        return _judge(str(path), choose(load_pem_x509_certificates(pem)))
    except ValueError:  # OpenSSL, which is more lenient, has accepted the file
        return Finding(_CHECK, "warning", f"the dates in {path} cannot be read", f"openssl x509 -dates -in {path}")


def _judge(name: str, certificate: Certificate) -> Finding:
    start, end = certificate.not_valid_before_utc.timestamp(), certificate.not_valid_after_utc.timestamp()
    now = time.time()
    if now < start:
        return Finding(_CHECK, "failed", f"{name} is valid only in {duration(start - now)}", "Check this node's clock.")
    if now > end:
        return Finding(_CHECK, "failed", f"{name} expired {duration(now - end)} ago", _RENEW)
    if end - now < min(NOTICE_SECONDS, NOTICE_SHARE_OF_LIFE * (end - start)):
        return Finding(_CHECK, "warning", f"{name} expires in {duration(end - now)}", _RENEW)
    return Finding(_CHECK, "ok", f"{name} is valid for {duration(end - now)}")


def _served(member: Member, pems: Pems) -> Certificate | None:
    """A collector's certificate, unverified so that an expired one can be read. `collectors.check` reports failures."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    pems.load_pair_into(context)
    if member.address:
        with (
            contextlib.suppress(OSError, ValueError),
            socket.create_connection(member.address, HANDSHAKE_SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=member.name) as secured,
        ):
            return load_der_x509_certificate(secured.getpeercert(binary_form=True) or b"")
    return None
