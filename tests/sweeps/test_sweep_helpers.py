"""A default sweep's theories in helper processes: the same bits, and nothing left behind."""

import signal
import sys
import threading
import time
import warnings
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from sweep_cases import SHORT, N, assert_same, build

import torchonline as to
from torchonline._support.messages import warn
from torchonline.dynamics import building
from torchonline.sweeps import helpers
from torchonline.theory import NoTheory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="helpers need Linux")
GAIN = [1.0]


class Scaled(to.Rule):
    def __init__(self, eta, extra=None):
        self.eta, self.extra = eta, extra

    def modulation(self, s):
        return GAIN[0] * self.eta * s.target


class Importing(to.Rule):
    def modulation(self, s):
        import sweep_cases

        return s.target / sweep_cases.N


def trainer_for(rule, **options):
    return to.Trainer(to.Student(N), to.Teacher(N), rule, replicas=2, **options)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def at_once(two_threads, monkeypatch):
    """Every theory waits for a helper. Gives, by rule, whether the helpers answered."""
    answered, predict, ask = {}, helpers.HelperPool.predict, helpers.HelperPool._ask

    def patient(self, *arguments):
        deadline = time.monotonic() + 120
        while (self._may_start or self._starting) and time.monotonic() < deadline:
            time.sleep(0.02)
        return predict(self, *arguments)

    def watched(self, function, process, arguments):
        reply = ask(self, function, process, arguments)
        answered.setdefault(process.name, set()).add(bool(reply))
        return reply

    monkeypatch.setattr(helpers.HelperPool, "_would_pay", lambda self: True)
    monkeypatch.setattr(helpers.HelperPool, "predict", patient)
    monkeypatch.setattr(helpers.HelperPool, "_ask", watched)
    return answered


def test_helpers_give_the_same_bits_and_end_with_the_sweep_even_on_ctrl_c(at_once, monkeypatch):
    class Locked(Scaled):
        pass

    monkeypatch.setitem(globals(), "GAIN", [0.5])  # importing this module anew would give 1
    makers = {
        "own": partial(trainer_for, Scaled(0.3)),
        "cannot travel": partial(trainer_for, Locked(0.3, threading.Lock())),
        "imports": partial(trainer_for, Importing()),
        "fluctuations": partial(build, fluctuations=True),
    }
    before, seen = set(psutil.Process().children(recursive=True)), set()

    class Interrupting(to.Callback):
        def on_start(self, event):
            deadline = time.monotonic() + 120
            while len(kept) < len(makers) and time.monotonic() < deadline:
                time.sleep(0.02)
            seen.update(set(psutil.Process().children(recursive=True)) - before)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    class Keeping(to.Callback):
        def on_end(self, event):
            kept.append(event)

    def make(kind):
        if kind == "last":
            return build(callbacks=[Interrupting()])
        return makers[kind](callbacks=[Keeping()])

    kept = []
    with pytest.raises(KeyboardInterrupt) as interrupt:
        to.sweep(make, {"kind": [*makers, "last"]}, **SHORT)
    assert at_once == {
        "Scaled": {True},
        "Locked": {False},
        "Importing": {False},
        "PerceptronRule": {True},
    }
    assert len(seen) == 3 and not any(process.is_running() for process in seen)

    monkeypatch.undo()
    monkeypatch.setitem(globals(), "GAIN", [0.5])
    torch.set_num_threads(1)
    alone = to.sweep(make, {"kind": [*makers]}, **SHORT)
    for part in ("simulation", "theory"):
        assert (
            getattr(interrupt.value.result, part).sel(kind=[*makers]).equals(getattr(alone, part))
        )


def test_a_small_sweep_starts_no_process(two_threads, monkeypatch):
    started = []
    monkeypatch.setattr(helpers.HelperPool, "_start", lambda self: started.append(self))
    to.sweep(build, {"eta": [0.1, 0.2, 0.3]}, **SHORT)
    assert not started


def test_a_helper_that_dies_costs_only_time(at_once, monkeypatch):
    ready_and_gone = "import os; [os.write(x, bytes(4)) for x in {descriptors}]"
    monkeypatch.setattr(helpers, "_START", ready_and_gone)
    result = to.sweep(build, {"eta": [0.1, 0.2, 0.3]}, **SHORT)
    assert at_once == {"PerceptronRule": {False}}
    torch.set_num_threads(1)
    assert_same(result, to.sweep(build, {"eta": [0.1, 0.2, 0.3]}, **SHORT))


def asked(function, rule=None):
    process = trainer_for(rule or Scaled(0.3))._last_model
    return process, helpers.packed((torch.get_default_dtype(), function, process, ()))


@pytest.mark.parametrize(
    "function",
    [lambda _: 1 / 0, lambda _: print("seen"), lambda _: warnings.warn("seen", stacklevel=1)],
)
def test_what_the_user_must_see_is_left_to_the_sweep(function):
    assert helpers.answer(asked(function)[1]) == helpers.DECLINED


def test_a_rule_that_arrives_changed_is_declined():
    process, question = asked(lambda _: 1, rule := Scaled(0.3))
    assert helpers.answer(question) != helpers.DECLINED
    rule.eta = 0.4
    assert not building.is_unchanged(process)
    question = helpers.packed((torch.get_default_dtype(), lambda _: 1, process, ()))
    assert helpers.answer(question) == helpers.DECLINED


def test_a_refusal_and_the_packages_warnings_come_back():
    def refuse(_):
        warn("careful")
        raise NoTheory("no")

    process, question = asked(refuse)
    found, said = helpers.unpacked(helpers.answer(question), known=process)
    assert (type(found), str(found), said) == (NoTheory, "no", [("careful", UserWarning)])


def test_an_array_keeps_its_strides():
    view = np.arange(60.0).reshape(6, 10)[::-2, 1::3]
    arrived = helpers.unpacked(helpers.packed(view))
    assert arrived.strides == view.strides and (arrived == view).all()
