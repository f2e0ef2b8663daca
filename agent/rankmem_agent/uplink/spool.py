"""Keeps reports of OOMs and exits on disk until their collectors have them, so that they outlive the agent."""

import contextlib
import fcntl
import json
import logging
import os
import threading
import zlib
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from rankmem_proto.v1.collector_pb2 import NodeReport

log = logging.getLogger(__name__)

CLOSING_SECONDS = 3.0


class Receipts(NamedTuple):
    collectors: frozenset[str] = frozenset()  # that have taken the report for good
    jobs: frozenset[str] = frozenset()  # whose events in the report one of those collectors has had


class Spool:
    """A file for each report. A thread of its own does the writing, so a slow disk holds up no rank."""

    def __init__(self, folder: Path) -> None:
        """Raises OSError if the folder cannot be used, and BlockingIOError if another agent has it."""
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = folder
        self._lock = (folder / "lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise
        except OSError:
            log.debug("%s has no locks", folder)  # Lustre, by default
        self._wanted: dict[str, bytes | None] = {}  # what each file is to hold
        self._changed = threading.Condition()
        self._closing = self._failing = False
        self._writer = threading.Thread(target=self._write_all, name="spool", daemon=True)
        self._writer.start()

    def load(self) -> list[tuple[NodeReport, Receipts]]:
        """What an earlier agent left, in the order in which it was made."""
        found = []
        for path in self._folder.glob("*.report"):
            try:
                header, _, body = zlib.decompress(path.read_bytes()).partition(b"\n")
                found.append((NodeReport.FromString(body), Receipts(*map(frozenset, json.loads(header)))))
            except (OSError, zlib.error, DecodeError, ValueError, TypeError):
                log.warning("dropped %s, which is damaged", path)
                self._want(path.name, None)
        if found:
            log.info("sending %d reports of OOMs and exits that were left in %s", len(found), self._folder)
        # A collector takes one agent's reports only in their own order, whatever the wall clock did meanwhile.
        began = {each.agent_id: each.at for each, _ in sorted(found, key=lambda pair: -pair[0].sequence)}
        return sorted(found, key=lambda pair: (began[pair[0].agent_id], pair[0].sequence))

    def put(self, report: NodeReport, receipts: Receipts) -> None:
        header = json.dumps(list(map(sorted, receipts))).encode()
        self._want(_name(report), header + b"\n" + report.SerializeToString())

    def remove(self, report: NodeReport) -> None:
        self._want(_name(report), None)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._writer.join(CLOSING_SECONDS)
        self._lock.close()

    def _want(self, name: str, content: bytes | None) -> None:
        with self._changed:
            self._wanted[name] = content
            self._changed.notify()

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted or self._closing)
                if not self._wanted:
                    return
                name = next(iter(self._wanted))
                content = self._wanted.pop(name)
            try:
                self._write(self._folder / name, content)
            except OSError as error:
                if not self._failing:
                    log.warning("cannot write in %s: %s; OOMs wait in memory alone", self._folder, error.strerror)
                self._failing = True

    def _write(self, path: Path, content: bytes | None) -> None:
        if content is None:
            path.unlink(missing_ok=True)
            return
        partial = self._folder / "partial"
        with partial.open("wb") as file:
            file.write(zlib.compress(content, 1))  # for its checksum as much as anything
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        self._failing = False
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):  # not every file system syncs a folder
            stack.callback(os.close, folder := os.open(self._folder, os.O_RDONLY))
            os.fsync(folder)


def _name(report: NodeReport) -> str:
    return f"{report.agent_id}-{report.sequence}.report"
