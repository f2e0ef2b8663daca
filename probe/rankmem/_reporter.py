"""The probe's one thread: it keeps a stream to the agent, answers polls, and delivers what must not be lost."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import select
import signal
import socket
import threading
import time
from collections import deque
from typing import Protocol

from rankmem import _faults, _last_words, _risk, _wire
from rankmem._transport import Stream

DEFAULT_SOCKET = "/run/rankmem/agent.sock"
METHOD = "/rankmem.v1.RankService/Watch"
ACK_WAIT_SECONDS = 0.25
LOOK_SECONDS = 0.2
RETRY_SECONDS = 1.0
RETRY_AFTER_REFUSAL_SECONDS = 60.0
UNACKNOWLEDGED_LIMIT = 256  # past it the oldest go; torch's own count of OOMs still includes them


class Subject(Protocol):
    """What the thread reports on. Each method is called on the probe's thread."""

    def identity(self) -> bytes | None:
        """None while the process is not to be reported."""

    def look(self) -> None: ...

    def sample(self) -> bytes: ...

    def reconnected(self) -> None: ...


def _socket_path() -> str:
    return os.environ.get("RANKMEM_SOCKET") or DEFAULT_SOCKET


class _Parcel:
    def __init__(self, ack_id: int, message: bytes) -> None:
        self.ack_id = ack_id
        self.message = _wire.with_ack_id(message, ack_id)
        self.sent = False
        self.settled = threading.Event()  # acknowledged, or there is nobody to acknowledge it


class Reporter:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._stream: Stream | None = None
        self._identity: bytes | None = None
        self._ack_ids = itertools.count(1)
        self._posted: deque[_Parcel] = deque(maxlen=UNACKNOWLEDGED_LIMIT)  # from the job's threads
        self._parcels: deque[_Parcel] = deque(maxlen=UNACKNOWLEDGED_LIMIT)
        self._retry_at = self._refused_until = 0.0
        self._stopping = False
        self._chance = random.Random()  # our own, so that the job's seeded one is left alone
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="rankmem", daemon=True)
        self._thread.start()

    def post(self, message: bytes) -> threading.Event:
        """Sends a fresh sample and then `message`, on every new stream until the agent acknowledges it."""
        parcel = _Parcel(next(self._ack_ids), message)
        self._posted.append(parcel)
        self._ring()
        return parcel.settled

    def deliver(self, message: bytes) -> None:
        """The probe's one wait, at exit: grpcio drops unread messages when a peer closes."""
        self.post(message).wait(ACK_WAIT_SECONDS)

    def stop(self) -> None:
        """The thread must be out of torch before the interpreter goes. The socket stays open until the process does."""
        self._stopping = True
        self._ring()
        self._thread.join(ACK_WAIT_SECONDS)

    def leave_last_words(self, oom: bytes, goodbye: bytes) -> None:
        """After `stop`. A frozen agent drops what it had not read of the stream when the process went."""
        is_unheard = any(parcel.message.startswith(oom) for parcel in (*self._posted, *self._parcels))
        if is_unheard and (identity := self._subject.identity()) is not None:
            _last_words.leave(_socket_path(), [identity, oom, self._subject.sample(), goodbye])

    def abandon(self) -> None:
        """In a forked child, which has our sockets and not our thread."""
        for inherited in (self._stream, self._bell, self._bell_push):
            if inherited is not None:
                inherited.close()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell_push.send(b"!", socket.MSG_NOSIGNAL)

    def _run(self) -> None:
        if threading.get_native_id() != os.getpid():  # gevent and eventlet run a "thread" on the main one
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals are for the job's threads
        agent_stirred = False
        while True:
            last_turn = self._stopping
            try:
                self._turn(agent_stirred)
            except Exception as error:
                if not isinstance(error, OSError):  # that is an agent that is away
                    _faults.failing("reporter", error)
                self._disconnect()
            if last_turn:
                return
            try:
                agent_stirred = self._sleep()
            except Exception as error:  # the job closed descriptors that it did not open
                _faults.failing("reporter", error)
                return

    def _turn(self, agent_stirred: bool) -> None:
        """Each system call hands the GIL to the job and takes it back, which costs both. So a quiet turn makes none."""
        self._subject.look()
        posted = [self._posted.popleft() for _ in range(len(self._posted))]
        self._parcels.extend(posted)
        now = time.monotonic()
        if self._stream is None and now >= (self._refused_until if posted else self._retry_at):
            self._connect()
        if self._stream is None:
            self._disconnect()
            return
        polled = agent_stirred and self._read(self._stream)
        unsent = [parcel for parcel in self._parcels if not parcel.sent]
        if unsent or (polled and not self._stream.congested):
            self._send_state(self._stream)
        for parcel in unsent:
            self._stream.send(parcel.message)
            parcel.sent = True
        self._stream.flush()

    def _connect(self) -> None:
        self._retry_at = time.monotonic() + RETRY_SECONDS
        if self._subject.identity() is not None:
            self._stream = Stream(_socket_path(), METHOD)
            self._send_state(self._stream)
            self._subject.reconnected()

    def _disconnect(self) -> None:
        stream, self._stream, self._identity = self._stream, None, None
        if stream is not None:
            with contextlib.suppress(OSError):
                stream.close()
        for parcel in self._parcels:
            parcel.sent = False
            parcel.settled.set()

    def _read(self, stream: Stream) -> bool:
        """Takes in what the agent said, and returns whether it polled."""
        messages = [_wire.agent_message(data) for data in stream.receive()]
        for message in messages:
            if message.refused:
                self._retry_at = self._refused_until = time.monotonic() + RETRY_AFTER_REFUSAL_SECONDS
            if message.notice is not None:
                _risk.hear(*message.notice)
            while message.ack_id and self._parcels and self._parcels[0].ack_id <= message.ack_id:
                self._parcels.popleft().settled.set()
        return any(message.poll for message in messages)

    def _send_state(self, stream: Stream) -> None:
        identity = self._subject.identity()
        if identity is not None and identity != self._identity:
            stream.send(identity)
            self._identity = identity
        stream.send(self._subject.sample())

    def _sleep(self) -> bool:
        """Returns whether there is news on the stream."""
        if not hasattr(select, "poll"):  # eventlet removes it
            time.sleep(LOOK_SECONDS)
            return True
        poller = select.poll()  # select() fails on descriptors above 1023, which jobs do reach
        poller.register(self._bell, select.POLLIN)
        if self._stream is not None:
            poller.register(self._stream, select.POLLIN | (select.POLLOUT if self._stream.wants_to_write else 0))
        # Uneven gaps keep the readings from beating against the job's step.
        seconds = RETRY_SECONDS if self._stream is None else LOOK_SECONDS * self._chance.uniform(0.5, 1.5)
        ready = dict(poller.poll(seconds * 1000))
        if ready.pop(self._bell.fileno(), None):
            self._bell.recv(4096)
        return bool(ready)
