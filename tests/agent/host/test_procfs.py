"""The tree of processes, which remembers parents between looks."""

import os
import signal
import subprocess

import psutil

from rankmem_agent.host import procfs
from support.waiting import wait_for


def test_the_tree_follows_new_children_and_orphans():
    tree = procfs.ProcessTree()
    tree.children()
    with subprocess.Popen(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE) as child:
        grandchild = int(child.stdout.readline())
        try:
            before = tree.children()
            child.kill()
            child.wait()
            adopter = wait_for(lambda: {psutil.Process(grandchild).ppid()} - {child.pid}, "its adoption").pop()
            after = tree.children()
        finally:
            os.kill(grandchild, signal.SIGKILL)

    assert child.pid in before[os.getpid()] and before[child.pid] == [grandchild]
    assert child.pid not in after[os.getpid()] and grandchild in after[adopter]


def test_a_process_that_has_gone_has_no_fields():
    with subprocess.Popen(["true"]) as child:
        assert int(procfs.stat(child.pid)[procfs.PARENT]) == os.getpid()
    assert procfs.stat(child.pid) == []
