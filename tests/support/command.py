"""What a command said."""

import json
from dataclasses import dataclass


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
