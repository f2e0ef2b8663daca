"""Runs the user's command so that nobody outside can tell that rankmem stands in between."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import click

FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
    signal.SIGWINCH,
}
_SI_KERNEL = 0x80
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class _NotRunnableError(click.ClickException):
    exit_code = 126  # as in a shell


class _NotFoundError(click.ClickException):
    exit_code = 127


class Job:
    def __init__(self, command: Sequence[str]) -> None:
        """Make it before any thread starts: threads inherit the blocked signals, which leaves them all to `wait`."""
        self._command = list(command)
        self._pid = 0
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the exit status would be lost
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*FORWARDED, signal.SIGCHLD})

    def start(self, env: Mapping[str, str]) -> None:
        name = self._command[0]
        try:
            self._pid = self._spawn(self._command, env)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", errno.ENOENT) == errno.ENOENT:
                hint = f"; try `python {name}`" if name.endswith(".py") and os.path.isfile(name) else ""
                raise _NotFoundError(f"cannot run {name}: not found{hint}") from None
            raise _NotRunnableError(f"cannot run {name}: {error.args[-1]}") from None
        for number in FORWARDED & signal.sigpending():  # came while monitoring started, so the job cannot have had them
            signal.sigwait({number})
            os.kill(self._pid, number)

    def wait(self) -> int:
        """Passes signals on until the job ends. Returns its status, or minus the signal that killed it.

        The job is left a zombie until `reap`: before Linux 6.15 the agent can read its status nowhere else.
        """
        while True:
            if ended := os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
            received = signal.sigwaitinfo({*FORWARDED, signal.SIGCHLD})
            if received.si_signo != signal.SIGCHLD and not self._job_got_it_too(received):
                os.kill(self._pid, received.si_signo)

    def reap(self) -> None:
        os.waitpid(self._pid, 0)

    def _spawn(self, command: list[str], env: Mapping[str, str]) -> int:
        try:
            return os.posix_spawnp(command[0], command, env, setsigmask=self._mask, setsigdef=_IGNORED_BY_PYTHON)
        except OSError as error:
            if error.errno != errno.ENOEXEC or command is not self._command:
                raise
        # A script with no #! line is for the shell, as it would be under env or nohup.
        return self._spawn(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]], env)

    def _job_got_it_too(self, received: signal.struct_siginfo) -> bool:
        """A terminal signals the whole process group, and to many jobs a second Ctrl-C means "quit at once"."""
        if received.si_code != _SI_KERNEL or os.getpgid(self._pid) != os.getpgrp():
            return False
        return received.si_signo != signal.SIGHUP or os.getsid(0) != os.getpid()  # a hang-up goes to the leader alone


def exit_as(status: int) -> NoReturn:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the only core worth having is the job's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)  # sys.exit gives 120 if the reader of our output has gone
