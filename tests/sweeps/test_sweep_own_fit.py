"""A point is what its trainer's own `fit` gives, and a resumed sweep notices every change."""

import io
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from sweep_cases import SHORT, AtEachPoint, N, alone, assert_same, bare, build, scalars

import torchonline as to

GRID = {"eta": [0.2, 0.5, 1.0]}
pytestmark = pytest.mark.usefixtures("without_pictures")


class WarmedUp(to.Trainer):
    """Two fits, a random rate, a change to a teacher that it knows otherwise, and an addition."""

    def __init__(self, eta, share=0.5, teacher=None, **options):
        self.task, self.share = teacher or to.Teacher(N), share
        super().__init__(to.Student(N), self.task, to.PerceptronRule(eta), replicas=3, **options)

    def fit(self, t_max, *, times=201):
        self.task.flip_prob = 0.0
        super().fit(self.share * t_max, times=times)
        self.task.flip_prob = 0.2
        result = super().fit(t_max, times=times, rule=to.Hebbian(1 + torch.rand(()).item()))
        return replace(result, simulation=result.simulation.assign(twice=2 * result.simulation.Q))


def test_a_subclass_gives_the_numbers_of_its_own_fit(tmp_path):
    result = to.sweep(WarmedUp, GRID, log_dir=tmp_path, **SHORT)
    for eta in GRID["eta"]:
        direct = alone(WarmedUp, eta=eta)
        for name in ("simulation", "theory"):
            assert getattr(result, name).sel(eta=eta, drop=True).equals(getattr(direct, name))
    assert scalars(tmp_path / "eta=0.5" / "simulation")[0] == list(range(0, 2001, 250))
    with ThreadPoolExecutor(3) as pool:
        assert_same(to.sweep(WarmedUp, GRID, executor=pool, **SHORT), result)
    assert_same(to.sweep(WarmedUp, GRID, log_dir=tmp_path, resume=True, **SHORT), result)
    with pytest.raises(ValueError, match=r"trainer\['share'\] was '0.5' and is now '0.25'"):
        to.sweep(lambda eta: WarmedUp(eta, 0.25), GRID, log_dir=tmp_path, resume=True, **SHORT)


def test_a_shared_teacher_does_not_drift_from_point_to_point():
    torch.manual_seed(1)  # not the sweep's seed
    teacher = to.Teacher(N, drift=1.0)
    before = teacher.weight.clone()
    to.sweep(lambda eta: WarmedUp(eta, teacher=teacher, theory=None), GRID, **SHORT)
    assert teacher.weight.equal(before)


def test_a_point_that_is_interrupted_in_its_second_fit_goes_on(tmp_path, monkeypatch):
    def make(eta):
        def press_ctrl_c(event):
            if event.t == 1.5 and presses and presses.pop():
                os.kill(os.getpid(), signal.SIGINT)
                assert trainer._fit_control.cancelled.wait(60)

        trainer = WarmedUp(eta, theory=None, callbacks=[AtEachPoint(press_ctrl_c)])
        return trainer

    presses, grid = [True], {"eta": [1]}
    monkeypatch.setattr("torchonline.training.loop.CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        to.sweep(make, grid, log_dir=tmp_path, **SHORT)
    assert len(list(tmp_path.glob("*/checkpoint*"))) == 2
    resumed = to.sweep(make, grid, log_dir=tmp_path, resume=True, **SHORT)
    assert_same(resumed, to.sweep(make, grid, **SHORT))
    assert not list(tmp_path.glob("*/checkpoint*"))


def forget_fluctuations(path):
    """As the releases wrote it."""
    stored = dict(np.load(io.BytesIO(path.read_bytes())))
    details = json.loads(stored["details"].tobytes())
    del details["identity"]["settings"]["fluctuations"]
    np.savez(path, **stored | {"details": np.frombuffer(json.dumps(details).encode(), np.uint8)})


@pytest.mark.parametrize("first", [False, True])
def test_a_resumed_sweep_refuses_a_change_of_fluctuations(first, tmp_path):
    def sweep(fluctuations):
        def make(eta):
            return build(eta, count=1, fluctuations=fluctuations)

        return to.sweep(make, {"eta": [1]}, t_max=0.5, times=2, log_dir=tmp_path, resume=True)

    result = sweep(first)
    assert result.settings[0]["fluctuations"] is first
    for is_old in (False, True):
        if is_old:
            forget_fluctuations(tmp_path / "eta=1" / "point.npz")
        with pytest.raises(ValueError, match=f"fluctuations was {first} and is now {not first}"):
            sweep(not first)
        assert_same(sweep(first), result)


class StopAfter(to.Callback):
    def __init__(self, t, trained):
        self.t, self.trained = t, trained

    def on_point(self, event):
        self.trained.append(event.t)
        return event.t >= self.t


class StopJustAfter(StopAfter):
    def on_point(self, event):
        self.trained.append(event.t)
        return event.t > self.t


def test_a_resumed_sweep_runs_a_stopped_point_again_only_if_its_callbacks_have_changed(tmp_path):
    def sweep(kind, t, **options):
        def make(stops):
            return bare(callbacks=[kind(t if stops else 9, trained)] if kind else [])

        trained.clear()
        return to.sweep(make, {"stops": [False, True]}, **SHORT, **options)

    trained, folder = [], {"log_dir": tmp_path, "resume": True}
    first = sweep(StopAfter, 0.5, **folder)
    assert_same(sweep(StopAfter, 0.5, **folder), first)
    assert not trained
    for kind, t, end in ((StopAfter, 1, 1), (StopJustAfter, 1, 1.5), (None, 0, -1)):
        resumed = sweep(kind, t, **folder)
        assert trained == np.arange(0, end + 0.1, 0.5).tolist()  # the other point is kept
        assert_same(resumed, sweep(kind, t))
    assert scalars(tmp_path / "stops=True" / "simulation")[0] == list(range(0, 2001, 500))
