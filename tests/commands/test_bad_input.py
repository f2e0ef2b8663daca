"""Bad input gets one clear line and a non-zero status."""

import gzip
import re
import socket

import click
import pytest

from rankmem_cli.main import rankmem
from support.host import RANKMEM

COMMANDS = {name: rankmem.get_command(None, name) for name in rankmem.list_commands(None)}
FREE_PORTS = {"RANKMEM_LISTEN": "127.0.0.1:0", "RANKMEM_HTTP": "127.0.0.1:0"}
JOB = ("--", "echo", "ran")


def assert_refused(host, arguments, complaint, status=None):
    result = host.finish(RANKMEM, *arguments, env=FREE_PORTS, cwd=host.folder, timeout=60)
    assert re.fullmatch(f"rankmem: .*{complaint}.*\n", result.stderr), result.stderr
    assert result.returncode == status if status else result.returncode > 0
    assert "ran" not in result.stdout.splitlines()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_wrong_flag(bare_host, command):
    assert_refused(bare_host, [command, "--wrong"], "No such option.*--wrong", status=2)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_also_a_variable(command):
    flags = [each for each in COMMANDS[command].params if isinstance(each, click.Option)]
    expected = {each.opts[0]: "RANKMEM_" + each.opts[0][2:].replace("-", "_").upper() for each in flags}
    assert {each.opts[0]: each.envvar for each in flags} == expected


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["wrong"], "No such command"),
        (["run"], "Missing argument"),
        (["run", "--collector", "nowhere", *JOB], "is not HOST:PORT"),
        (["run", "--job-id", "two\nlines", *JOB], "printable"),
        (["run", "--report", "missing/r.json", *JOB], "No such file"),
        (["run", "--report", ".", *JOB], "it is a folder"),
        (["run", "--report", "x" * 300, *JOB], "too long"),
        (["run", "--report", "loop", *JOB], "symbolic links"),
        (["run", "--record", "file/r.gz", *JOB], "Not a directory"),
        (["collector", "--listen", "127.0.0.1:99999"], "is not HOST:PORT"),
        (["collector", "--data-dir", "file/data"], "cannot write in file/data"),
        (["agent", "--data-dir", "file"], "cannot write in file"),
        (["agent", "--socket", "file"], "is not a socket"),
        (["agent", "--socket", "file/agent.sock"], "cannot listen on file/agent.sock"),
        (["agent", "--socket", "x" * 120], "at most 107 bytes"),
        (["demo", "--report", "missing/r.json"], "No such file"),
        (["demo", "--report", "r.json", "--serve"], "does not end"),
        (["demo", "missing.gz"], "No such file"),
    ],
    ids=lambda value: " ".join(value)[:40] if isinstance(value, list) else "",
)
def test_a_bad_value(bare_host, arguments, complaint):
    (bare_host.folder / "file").touch()
    (bare_host.folder / "loop").symlink_to("loop")
    assert_refused(bare_host, arguments, complaint)


def test_a_job_that_cannot_be_run_ends_as_in_a_shell(bare_host):
    for command, status, reason in (("./missing", 127, "not found"), (".", 126, "Permission denied")):
        result = bare_host.finish(RANKMEM, "run", "--", command)
        assert result.returncode == status
        assert result.stderr.splitlines()[1:] == [f"rankmem: cannot run {command}: {reason}"]


@pytest.mark.parametrize(
    "arguments", ["collector --listen", "collector --http", "agent --http", "demo --serve --listen"]
)
def test_a_port_in_use(bare_host, arguments):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert_refused(bare_host, [*arguments.split(), address], f"cannot listen on {address}: Address already in use")


def test_a_second_agent_leaves_the_socket_to_the_first_which_stops_cleanly(bare_host):
    first = bare_host.start(RANKMEM, "agent", env={**FREE_PORTS, "WATCHDOG_USEC": "soon"})
    first.says("running a collector inside")
    assert_refused(bare_host, ["agent"], "another agent is using it")
    first.terminate()
    assert first.wait() == 0, first.output
    assert not bare_host.socket.exists()


@pytest.mark.parametrize(
    "content",
    [
        b"not gzip",
        gzip.compress(b'{"at": 1}\n' * 100)[:-12],
        gzip.compress(b""),
        gzip.compress(b'{"loss": 0.1}\n'),
        gzip.compress(b'{"monotonic_seconds": "Infinity"}\n{}\n'),
        gzip.compress(b'{"monotonic_seconds": 1e9}\n{"monotonic_seconds": 1}\n'),
    ],
    ids=["not gzip", "cut short", "empty", "other JSON", "no time", "backwards"],
)
def test_a_bad_recording(bare_host, content):
    (bare_host.folder / "bad.gz").write_bytes(content)
    assert_refused(bare_host, ["demo", "bad.gz"], "cannot read bad.gz")
