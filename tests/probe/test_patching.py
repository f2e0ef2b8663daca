"""What the probe puts in place of the job's functions."""

import contextlib
import sys
import threading
from types import SimpleNamespace

import pytest

from rankmem._patching import after_call
from rankmem._process import ExitWatch


def test_a_function_that_is_watched_once_is_its_own_again_after_its_first_call():
    owner, calls = SimpleNamespace(size=len), []
    after_call(owner, "size", calls.append, once=True)
    assert (owner.size("ab"), owner.size("abc")) == (2, 3)
    assert (calls, owner.size) == (["ab"], len)


def test_only_the_main_threads_exit_gives_the_status(monkeypatch):
    def end_thread():
        with contextlib.suppress(SystemExit):
            sys.exit(4)

    monkeypatch.setattr(sys, "exit", sys.exit)  # so that it is put back
    monkeypatch.delattr(sys, "last_value", raising=False)
    watch = ExitWatch()
    watch.watch_sys_exit()
    thread = threading.Thread(target=end_thread)
    thread.start()
    thread.join()
    assert watch.status() is None
    with pytest.raises(SystemExit):
        sys.exit(3)
    assert watch.status() == 3
