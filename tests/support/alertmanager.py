"""A real Alertmanager on loopback, and the webhook that it pages."""

import contextlib
import http.server
import json
import re
import threading
import time

from support.programs import free_address, require
from support.prometheus import DEPLOY


@contextlib.contextmanager
def taking_posts(take):
    """Yields the address of a server that calls `take` with the path and the JSON of each POST."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            take(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Webhook:
    def __init__(self, stack):
        self.received = []
        self.address = stack.enter_context(taking_posts(self._take))

    def alerts(self, name, status):
        return [each for each in self.received if (each["labels"]["alertname"], each["status"]) == (name, status)]

    def _take(self, path, body):
        self.received.extend({**alert, "received_at": time.time(), "receiver": path} for alert in body["alerts"])


def start_alertmanager(host, webhook, address=None):
    """With the shipped route, except that it looks for resolved alerts more often. Returns its URL."""
    require("prometheus-alertmanager")
    address = address or free_address()
    route = (DEPLOY / "alertmanager/alertmanager.yml").read_text()
    route = re.sub(r"group_interval: \w+", "group_interval: 1s", route)
    config = host.folder / f"alertmanager-{address}.yml"
    config.write_text(route.replace("127.0.0.1:5001", webhook.address))
    flags = [f"--config.file={config}", f"--storage.path={config}.data", f"--web.listen-address={address}"]
    host.start("prometheus-alertmanager", *flags, "--cluster.listen-address=").says("Listening on")
    return f"http://{address}"
