"""A TCP proxy on loopback that can be cut: like a lost route, it then swallows everything and closes nothing."""

import contextlib
import functools
import select
import socket
import socketserver
import threading

import psutil


class Wire(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target = host, int(port)
        self.cut = set()  # the PIDs of clients that are cut off, or "all"
        super().__init__(("127.0.0.1", 0), None)
        self.target = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def finish_request(self, near, address):
        @functools.cache
        def is_from(who):
            return who == "all" or address[1] in _ports_of(who)

        def is_cut():
            return any(map(is_from, list(self.cut)))

        has_lost_bytes = False
        with contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            while not has_lost_bytes or is_cut():  # once mended, a connection with a hole in it is reset
                for source in select.select([near, far], [], [], 0.2)[0]:
                    data = source.recv(1 << 16)
                    if not data:
                        return
                    has_lost_bytes |= is_cut()
                    if not has_lost_bytes:
                        (far if source is near else near).sendall(data)


def _ports_of(pid):
    try:
        return {each.laddr.port for each in psutil.Process(pid).net_connections("tcp")}
    except psutil.Error:
        return set()
