"""Small sweeps, and ways to look at what they leave."""

from pathlib import Path

import numpy as np
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import torchonline as to

N = 30
SHORT = {"t_max": 2, "times": 5}


def build(eta=0.5, count=2, size=N, **options):
    teachers = to.EnsembleTeachers(to.Teacher(size), count, cosine=0.7)
    options = {"replicas": 4} | options
    return to.Trainer(to.Student(size), teachers, to.PerceptronRule(eta), **options)


def bare(eta=0.5, **options):
    """Without the theory, which is most of a small point's cost."""
    return build(eta, theory=None, **options)


def alone(make, seed=0, t_max=2, times=5, **point):
    torch.manual_seed(seed)
    return make(**point).fit(t_max, times=times)


class AtEachPoint(to.Callback):
    def __init__(self, action):
        self.action = action

    def on_point(self, event):
        return self.action(event)


def assert_same(a, b):
    """To the bit, with every label and record."""
    assert a.simulation.identical(b.simulation)
    assert a.theory is b.theory is None or a.theory.identical(b.theory)
    for name in ("engine", "backend", "theory_note", "failure"):
        assert getattr(a, name).identical(getattr(b, name)), name
    assert (a.seed, a.settings) == (b.seed, b.settings)


def contents(folder: Path):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def summaries(run: Path):
    """(step, value) for everything in the run's files, with nothing purged."""
    for path in sorted(run.glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                yield event.step, value


def scalars(run: Path, tag="eps_g"):
    found = [(step, value.simple_value) for step, value in summaries(run) if value.tag == tag]
    return [step for step, _ in found], np.float32([value for _, value in found])
