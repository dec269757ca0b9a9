"""Problems, users' rules and statistics that the tests share."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import torchonline as to

PAIRS = [
    (engine, backend) for engine in ("overlap", "weights") for backend in ("compiled", "torch")
]
every_pair = pytest.mark.parametrize(("engine", "backend"), PAIRS)
every_backend = pytest.mark.parametrize("backend", ["compiled", "torch"])


def single(n=100, units=1, **options):
    """A student orthogonal to a teacher of orthonormal rows."""
    noise = {key: options.pop(key) for key in ("noise_var", "flip_prob") if key in options}
    spherical = options.pop("spherical", False)
    teacher = to.Teacher(n, units, orthonormal=True, **options, **noise)
    return to.Student(n, units, spherical=spherical, **options).initialize(teacher), teacher


def linear(n=100, units=3, **options):
    return single(n, units, activation="linear", **options)


def ensemble(n=100, count=10, **options):
    teachers = to.EnsembleTeachers(to.Teacher(n, orthonormal=True), count, 0.7, 0.49, **options)
    return to.Student(n).initialize(teachers), teachers


def fit(problem, rule, t_max=1.0, times=5, **options):
    return to.Trainer(*problem, rule, **{"seed": 1, "theory": None} | options).fit(
        t_max, times=times
    )


def trainer_for(problem, rule=to.Hebbian(1.0), **options):  # noqa: B008
    return to.Trainer(*problem, rule, **{"seed": 1} | options)


def standard_error(samples):
    return np.std(samples, axis=0, ddof=1) / len(samples) ** 0.5


def assert_mean(samples, expected, floor=1e-6):
    """Within 4 standard errors. The floor is for values without scatter, held in float32."""
    samples = np.asarray(samples)
    gap = np.abs(samples.mean(0) - np.asarray(expected)) / np.hypot(standard_error(samples), floor)
    assert gap.max() < 4, f"{gap.max():.1f} standard errors: {samples.mean(0)} for {expected}"


def assert_same_mean(first, second):
    first, second = np.asarray(first), np.asarray(second)
    assert_mean(first, second.mean(0), np.hypot(standard_error(second), 1e-6))


def read_events(folder):
    """Every event as it was written, without TensorBoard's purging and thinning."""
    paths = sorted(Path(folder).glob("events.out.tfevents.*"))
    return [event for path in paths for event in LegacyEventFileLoader(str(path)).Load()]


def read_scalars(folder):
    """{tag: array of (step, value)}."""
    found = {}
    for event in read_events(folder):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return {tag: np.array(points) for tag, points in found.items()}


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def run_python(code, *arguments, **options):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def forked(main, *arguments):
    """Run `main` as a script, but without importing torch again. Yields it and its output lines."""

    def work():
        try:
            with redirect_stdout(os.fdopen(writer, "w")):
                sys.exit(main(*arguments))
        except KeyboardInterrupt:  # as Python ends a script
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)

    reader, writer = os.pipe()
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    os.close(writer)
    with os.fdopen(reader) as lines:
        try:
            yield process, lines
        finally:
            process.kill()
            process.join()


@dataclass(frozen=True)
class Formula(to.Rule):
    formula: object

    def modulation(self, s):
        return self.formula(s)


@dataclass(frozen=True)
class Margin(to.Rule):
    eta: float
    kappa: float

    def modulation(self, s):
        return self.eta * s.target * (s.target * s.field <= self.kappa)


@dataclass(frozen=True)
class Annealed(to.PerceptronRule):
    def modulation(self, s):
        return super().modulation(s) / (1 + s.t)


@dataclass(frozen=True)
class Decaying(to.Rule):
    eta: float

    def modulation(self, s):
        return self.eta * s.target

    def shrinkage(self, s):
        return 0.3 * s.Q + 0.2 * s.field.abs()


@dataclass(frozen=True)
class Reinforce(to.Rule):
    """A stochastic binary unit, rewarded where its action matches the label."""

    eta: float

    def modulation(self, s):
        chance = torch.sigmoid(2 * s.field)
        action = (s.rand(1) < chance).double()
        return self.eta * (2 * action - 1) * s.target * (action - chance)


@dataclass(frozen=True)
class RunningBaseline(to.StatefulRule):
    """Node perturbation against a running average of the error."""

    eta: float

    def initial_state(self, units):
        return torch.ones(1)

    def step(self, s, state):
        noise = 0.5 * s.randn(s.field.shape[-1])
        error = 0.5 * (s.target - s.respond(s.field + noise)).square().sum(-1, keepdim=True)
        return -4 * self.eta * (error - state) * noise, 0.9 * state + 0.1 * error


class StopAt(to.Callback):
    def __init__(self, t):
        self.t = t

    def on_point(self, event):
        return event.t >= self.t


class Signalling(to.Callback):
    """Presses Ctrl-C once."""

    def __init__(self, t):
        self.t = t

    def on_point(self, event):
        if event.t >= self.t:
            self.t = np.inf
            signal.raise_signal(signal.SIGINT)
