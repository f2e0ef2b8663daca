import json
import os
import sys
from dataclasses import dataclass

import pytest

from rankmem_cli.main import main


@dataclass
class Said:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def rows(self):
        """Each line's words, with single spaces."""
        return [" ".join(line.split()) for line in self.out.splitlines()]

    @property
    def refusal(self):
        assert self.status and not self.out and self.err.count("\n") == 1, self
        return self.err


@pytest.fixture
def data_dir(bare_host):
    return bare_host.folder / "data"


@pytest.fixture
def rankmem(bare_host, monkeypatch, capsys):
    """The command as a user of `bare_host` has it, run in this process to save its imports."""
    monkeypatch.setattr(os, "environ", dict(bare_host.env))
    monkeypatch.chdir(bare_host.folder)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rankmem", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Said(exit.value.code or 0, *capsys.readouterr())

    return run
