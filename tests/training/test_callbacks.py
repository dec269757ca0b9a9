"""Callbacks and Ctrl-C: what a fit shows on its way, and keeps when it is stopped."""

import contextlib
import copy
import signal

import numpy as np
import pytest
from problems import (
    Signalling,
    StopAt,
    every_backend,
    fit,
    linear,
    single,
    trainer_for,
)

import torchonline as to

pytestmark = pytest.mark.usefixtures("without_pictures")


class Recorder(to.Callback):
    def __init__(self):
        self.seen = []

    def on_start(self, event):
        self.seen.append(("start", event))

    def on_point(self, event):
        self.seen.append(("point", event))

    def on_end(self, event):
        self.seen.append(("end", event))


class TestCallbacks:
    def test_they_see_every_point_read_only(self):
        recorder = Recorder()
        result = fit(single(), to.Hebbian(1.0), 3, [1, 2], replicas=4, callbacks=[recorder])
        assert [(kind, event.t) for kind, event in recorder.seen] == [
            ("start", 0),
            ("point", 1),
            ("point", 2),
            ("end", 3),
        ]
        event = recorder.seen[2][1]
        assert np.array_equal(event.replicas["eps_g"], result.simulation.eps_g[:, 1])
        assert event.values["eps_g"] == pytest.approx(result.simulation.eps_g[:, 1].mean())
        with pytest.raises(TypeError):
            event.values["eps_g"] = 0
        with pytest.raises(ValueError, match="read-only"):
            event.replicas["eps_g"][0] = 0

    def test_true_stops_the_run_at_that_point(self):
        recorder = Recorder()
        trainer = trainer_for(single(), callbacks=[StopAt(2), recorder])
        assert trainer.fit(5, times=6).simulation.t[-1] == 2
        assert trainer.student.examples_seen == 200
        assert [(kind, event.t) for kind, event in recorder.seen[-2:]] == [("point", 2), ("end", 2)]

    def test_one_that_fails_loses_nothing(self, tmp_path):
        class Failing(to.Callback):
            def on_point(self, event):
                return 1 / (2 - event.t) < 0

        trainer = trainer_for(single(), callbacks=[Failing()], log_dir=tmp_path)
        with pytest.raises(ZeroDivisionError):
            trainer.fit(5, times=6)
        assert trainer.t == 2 and to.load(tmp_path).simulation.t[-1] == 2


@every_backend
def test_ctrl_c_keeps_the_points_and_the_same_call_finishes_the_run(backend, tmp_path):
    problem = single()
    unbroken = trainer_for(copy.deepcopy(problem), replicas=4, backend=backend).fit(5, times=6)
    trainer = trainer_for(
        problem, replicas=4, backend=backend, callbacks=[Signalling(2)], log_dir=tmp_path
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(5, times=6)
    assert trainer.result.simulation.identical(unbroken.simulation.sel(t=[0, 1, 2]))
    assert to.load(tmp_path).simulation.identical(trainer.result.simulation)
    finished = trainer.fit(5, times=6)
    assert finished.simulation.identical(unbroken.simulation)
    assert finished.theory.identical(unbroken.theory)


def test_a_programs_own_signal_handler_decides():
    heard = []
    before = signal.signal(signal.SIGINT, lambda *_: heard.append(1))
    try:
        result = trainer_for(single(), callbacks=[Signalling(2)]).fit(5, times=6)
    finally:
        signal.signal(signal.SIGINT, before)
    assert heard == [1] and result.simulation.t[-1] == 5


class Adjustable(to.Rule):
    def __init__(self, eta):
        self.eta = eta

    def modulation(self, s):
        return self.eta * (s.target - s.output)


@pytest.mark.parametrize("ending", [StopAt, Signalling])
def test_the_theory_after_an_early_end_and_a_rule_changed_in_place(ending):
    rule, callback = Adjustable(0.1), ending(2)
    trainer = trainer_for(linear(10_000, 1), rule, callbacks=[callback])
    with contextlib.suppress(KeyboardInterrupt):
        trainer.fit(10, times=11)
    rule.eta, callback.t = 1.0, 99
    result = trainer.fit(3, times=2)
    # After Ctrl-C it goes on from the measured student; at η = 1 the error falls as exp(−t).
    before = (result.theory if ending is StopAt else result.simulation).eps_g.sel(t=2).item()
    assert result.theory.eps_g[-1] == pytest.approx(before / np.e, rel=1e-5)


@pytest.mark.parametrize("what", ["rule", "teacher", "student"])
def test_a_callback_that_changes_the_problem_is_not_ignored(what):
    class Meddling(to.Callback):
        def on_point(self, event):
            if event.t == 2 and what == "rule":
                trainer.rule.eta = 1.0
            elif event.t == 2:
                getattr(trainer, what).weight.data.neg_()

    trainer = trainer_for(linear(), Adjustable(0.1), callbacks=[Meddling()], theory=None)
    with pytest.raises(RuntimeError, match=f"changed the {what}.*Return True"):
        trainer.fit(5, times=6)
    assert trainer.t == 2


def test_divergence_is_reported_after_ctrl_c_too():
    trainer = trainer_for(linear(), to.GradientRule(10.0), callbacks=[Signalling(5)])
    with pytest.warns(to.DivergenceWarning), pytest.raises(KeyboardInterrupt):
        trainer.fit(10, times=11)
