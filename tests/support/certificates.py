"""Certificates and tokens, made by the recipe in docs/security.md."""

import os
import re
import ssl
import subprocess

from support.host import TESTS
from support.programs import require


def documented(language):
    """The first block of that language in the page."""
    return re.search(rf"```{language}\n(.*?)```", (TESTS.parent / "docs/security.md").read_text(), re.DOTALL)[1]


class Certificates:
    """For the roles collector, agent and reader."""

    def __init__(self, folder, names="DNS:localhost,IP:127.0.0.1"):
        require("openssl")
        folder.mkdir()
        self.folder, self.ca, self._names = folder, folder / "ca.pem", names
        self.renew()

    def renew(self):
        env = os.environ | {"NAMES": self._names}
        subprocess.run(["sh", "-c", documented("sh")], cwd=self.folder, env=env, check=True, capture_output=True)

    def own(self, role):
        return ["--tls-cert", self.folder / f"{role}.pem", "--tls-key", self.folder / f"{role}.key"]

    def mutual(self, role):
        return [*self.own(role), "--tls-ca", self.ca]

    def token_file(self, role):
        return self.folder / f"{role}.token"

    def token(self, role):
        return self.token_file(role).read_text().strip()

    def token_flags(self):
        """For a collector."""
        return ["--agent-token-file", self.token_file("agent"), "--reader-token-file", self.token_file("reader")]

    def context(self, role=None):
        """For an HTTPS client."""
        context = ssl.create_default_context(cafile=self.ca)
        if role:
            context.load_cert_chain(*self.own(role)[1::2])
        return context

    def trust(self, role=None, token=None):
        """For a gRPC client."""
        from rankmem_proto.credentials import Tls, Tokens
        from rankmem_proto.trust import ClientTrust

        cert, key = self.own(role)[1::2] if role else (None, None)
        return ClientTrust(Tls(cert, key, self.ca), token and Tokens(token))
