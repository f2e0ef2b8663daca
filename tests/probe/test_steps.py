"""DeepSpeed's steps are counted in test_topology.py, which imports it anyway."""

import json
import runpy
from types import SimpleNamespace

from rankmem import _rank
from rankmem._model_size import TrainedModel
from rankmem._steps import StepCounter
from support.host import PROGRAMS, PYTHON


def test_five_steps_count_as_five_in_every_style_of_training(bare_host):
    result, jobs = bare_host.watch(PYTHON, PROGRAMS / "topology_steps.py")

    assert result.returncode == 0, result.stderr
    counts = json.loads(result.stdout)
    assert len(counts) == 15
    assert counts == dict.fromkeys(counts, 5)
    assert jobs[0]["ranks"][0]["steps"] > sum(counts.values())  # with the warm-ups


class Training:
    """A rank of paper torch, with a clock that only its steps move, and with the test for the probe's thread."""

    param_groups = ()  # it is its own optimizer

    def __init__(self, monkeypatch):
        torch = SimpleNamespace(**runpy.run_path(str(PROGRAMS / "paper_torch/torch/__init__.py")))
        self.seconds = self.forward_passes = 0
        self.read_at_steps = []
        torch._C._autograd = SimpleNamespace(_get_sequence_nr=lambda: self.forward_passes)
        monkeypatch.setattr(_rank, "time", SimpleNamespace(monotonic=lambda: self.seconds, process_time=float))
        monkeypatch.setattr(_rank, "Reporter", lambda subject: None)
        monkeypatch.setattr(_rank, "_update_model", lambda *args: None)
        monkeypatch.setattr(TrainedModel, "wants_first_breakdown", lambda *args: False)
        monkeypatch.setattr(_rank, "_read_from_job", lambda *args, **kwargs: self._note_read())
        self.steps = StepCounter(torch, self._tell)
        self.rank = _rank.Rank(_rank.Shared(torch, self.steps, is_late=False))
        self.rank.cuda_initialised()

    def train(self, steps, seconds_each):
        """Returns the steps at whose end the floor was read."""
        self.read_at_steps = []
        for _ in range(steps):
            self.seconds += seconds_each
            self.forward_passes += 1
            self.steps.after_step(self, (), {})
        return self.read_at_steps

    def _tell(self, optimizer):
        self.rank.optimizer_stepped(optimizer)

    def _note_read(self):
        self.read_at_steps.append(self.steps.count)


def test_every_slow_step_is_read_and_a_fast_one_after_each_look(monkeypatch):
    job = Training(monkeypatch)
    assert job.train(4, seconds_each=0.15) == [1, 2, 3, 4]
    assert job.train(96, seconds_each=0.002) == []
    job.rank.look()
    assert job.train(100, seconds_each=0.002) == [101]
    assert (job.steps.count, job.steps.has_graph()) == (200, False)

    job.seconds += 30  # an evaluation, after which steps are slow again
    job.rank.look()
    assert job.train(3, seconds_each=0.15) == [201, 202, 203]


def test_the_first_step_after_each_sample_is_read_however_soon_it_comes(monkeypatch):
    job = Training(monkeypatch)
    assert job.train(10, seconds_each=0.002) == [1]
    job.rank.sample()
    assert job.train(10, seconds_each=0.002) == [11]
