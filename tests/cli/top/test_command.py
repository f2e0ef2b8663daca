"""`rankmem top` in a pipe, and in a real terminal: tmux."""

import json
import os
import re
import shlex
import signal

import psutil
import pytest

from rankmem_collector.history.settings import HistorySettings
from rankmem_proto.address import Address
from support.host import RANKMEM
from support.programs import free_address, require
from support.stage import Stage, made_up
from support.waiting import wait_for


class Tmux:
    def __init__(self, host):
        require("tmux")
        self._host = host
        self("new-session", "-d", "-x", "80", "-y", "24", "PS1='ready> ' bash --norc")
        self.shows("ready>")

    def __call__(self, *arguments):
        command = ("tmux", "-u", "-f", os.devnull, "-S", self._host.folder / "tmux.sock", *arguments)
        env = {"LC_ALL": "C.UTF-8", "NO_COLOR": "", "COLUMNS": "80", "LINES": "24"}
        result = self._host.finish(*command, env=env, cwd=self._host.folder)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def run(self, *command):
        self("send-keys", shlex.join(command), "Enter")

    def shows(self, pattern):
        wait_for(lambda: re.search(pattern, self("capture-pane", "-p"), re.M), lambda: self("capture-pane", "-p"))

    def has_colour(self):
        return bool(re.search(r"\x1b\[(\d+;)*3[1-6]m", self("capture-pane", "-p", "-e")))

    def is_as_it_was(self):
        return self("display", "-p", "#{alternate_on} #{cursor_flag}") == "0 1\n"


@pytest.fixture
def tmux(bare_host):
    made = Tmux(bare_host)
    yield made
    made("kill-server")


def test_it_follows_a_job_through_a_restart_of_the_collector(tmux):
    address = Address.parse(free_address())
    with Stage(listen=address) as stage:
        finish = stage.play("leak", share=0.7)
        stage.hear(made_up("large", 1024, stages=16))
        tmux.run(RANKMEM, "top", "--collector", stage.target)
        tmux.shows(r"2 jobs running, 1 needs attention(.*\n)+›▲ At risk +leak .* \d+ s$")
        assert tmux.has_colour()
        tmux("send-keys", "Down", "Enter", "s", "End")
        tmux.shows(r"^›1023 +15 large-127 +7 ▇+(.*\n)+.* 1024/1024$")
        tmux("send-keys", "s", "Left", "Home", "Enter")
        tmux.shows("At risk: Rank 1")
        finish()
        tmux.shows(r"Out of memory: Rank 1(.*\n)+› +1 .* ran out$")
    tmux.shows(r"does not answer\. These figures\s+are\s+\d+\s+s\s+old(.*\n)+.*ran out$")
    with Stage(listen=address) as stage:
        stage.hear(made_up("later"))
        tmux("send-keys", "Escape")
        tmux.shows(r"1 job running.*\n state.*\n›✓ No alerts +later")
        tmux("resize-window", "-x", "60", "-y", "10")
        tmux.shows(r"\A(.*\n){9}↑↓ move.* 1/1$")
        tmux("send-keys", "q")
        wait_for(tmux.is_as_it_was, "the terminal to be given back")


def test_it_has_no_colour_if_told_and_gives_the_terminal_back_on_signals(tmux):
    with Stage() as stage:
        stage.hear(made_up("calm"))
        tmux.run("env", "NO_COLOR=1", RANKMEM, "top", "calm", "--collector", stage.target)
        tmux.shows("No alerts: Nothing points to an OOM")
        assert not tmux.has_colour()
        tmux("send-keys", "C-z")
        tmux.shows("Stopped")
        assert tmux.is_as_it_was()
        tmux.run("fg")
        tmux.shows("No alerts: Nothing points to an OOM")
        [top] = psutil.Process(int(tmux("display", "-p", "#{pane_pid}"))).children()
        top.send_signal(signal.SIGTERM)
        wait_for(tmux.is_as_it_was, "the terminal to be given back")


def test_in_a_terminal_report_saves_the_page_under_a_safe_name(tmux, bare_host):
    with Stage() as stage:
        stage.hear(made_up("../a b"))
        tmux.run(RANKMEM, "report", "../a b", "--html", "--collector", stage.target)
        tmux.shows(r"The page is in rankmem-\.\._a_b\.html")
    assert (bare_host.folder / "rankmem-.._a_b.html").read_text("utf-8").startswith("<!doctype html>")


def test_a_pipe_gets_it_once_through_the_agent(bare_host):
    long_name = "name-" * 30
    with Stage(listen=Address.parse(free_address())) as stage:
        stage.hear(made_up(long_name, 40, uid=os.getuid(), node="rack"))
        stage.hear(made_up("elsewhere", uid=os.getuid()))
        bare_host.agent(stage)
        listed = bare_host.finish(RANKMEM, "top", "--on", "rack-004", env={"PYTHONIOENCODING": "ascii"}).stdout
        assert long_name in listed and "elsewhere" not in listed and "\x1b" not in listed
        assert len(re.findall(r"^ +\d+ rack-", bare_host.finish(RANKMEM, "top", "name").stdout, re.M)) == 40
        [job] = json.loads(bare_host.finish(RANKMEM, "top", "else", "--json").stdout)["jobs"]
        assert sum(job["ranks"][0]["stack"].values()) == 80 << 30
        missing = bare_host.finish(RANKMEM, "top", "absent")
        assert missing.returncode == 1 and re.fullmatch(r"rankmem: no job 'absent' .*\n", missing.stderr)
    away = bare_host.finish(RANKMEM, "top", "--once")
    assert (away.returncode, away.stdout, away.stderr.count("\n")) == (1, "", 1)


def test_with_no_agent_it_shows_what_a_run_has_stored(bare_host):
    assert "No job is running" in bare_host.finish(RANKMEM, "top").stdout
    with Stage(history=HistorySettings(bare_host.folder / "data")) as stage:
        stage.play("leak", share=0.7)

        def labels():
            return [
                job["verdict"]["label"] for job in json.loads(bare_host.finish(RANKMEM, "top", "--json").stdout)["jobs"]
            ]

        wait_for(lambda: labels() == ["At risk"], labels)
