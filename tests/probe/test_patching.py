"""What the probe puts in place of the job's functions."""

from types import SimpleNamespace

from rankmem._patching import wrap


def test_a_function_that_is_watched_once_is_its_own_again_after_its_first_call():
    owner, calls = SimpleNamespace(size=len), []
    wrap("test", owner, "size", after=calls.append, once=True)
    assert (owner.size("ab"), owner.size("abc")) == (2, 3)
    assert (calls, owner.size) == (["ab"], len)
