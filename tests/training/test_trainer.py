"""One fit: its arguments, its result, and what it leaves alone."""

import signal
import tracemalloc

import numpy as np
import pytest
import torch
from problems import (
    assert_mean,
    ensemble,
    every_pair,
    fit,
    linear,
    single,
    trainer_for,
)

import torchonline as to


def test_the_variables_and_their_dimensions():
    student, teachers = ensemble()
    result = trainer_for((student, teachers), replicas=4, test_size=10, watch={"a": teachers}).fit(
        2
    )
    assert {name: value.dims[2:] for name, value in result.simulation.items()} == {
        **dict.fromkeys(["eps_g", "R", "R_J", "Q", "l", "eps_test"], ()),
        "R_matrix": ("unit", "teacher_unit"),
        "Q_matrix": ("unit", "other_unit"),
        "R_BJ": ("member",),
        "eps_watch": ("watched",),
    }
    assert set(result.theory) == set(result.simulation) - {"eps_test"} | {
        "eps_g_error",
        "eps_watch_error",
    }
    assert result.simulation.eps_g.dims == ("replica", "t") and result.theory.eps_g.dims == ("t",)
    assert np.array_equal(result.theory.t, np.arange(201) / 100)
    assert (result.seed, result.log_dir, result.theory_note) == (1, None, None)
    assert np.allclose(result.simulation.eps_watch.sel(watched="a"), result.simulation.eps_g)


def test_time_t_is_sampled_after_round_tN_examples():
    result = fit(single(10), to.WeightDecay(to.Hebbian(0.0), 5.0), 1, [0.04, 0.06, 0.14, 0.56])
    assert result.simulation.t.values.tolist() == [0.04, 0.06, 0.14, 0.56]
    assert np.allclose(result.simulation.l[0], 0.5 ** np.array([0, 1, 1, 6]))


@pytest.mark.parametrize(
    "times", [np.arange(0, 4) * 0.1, torch.linspace(0, 0.3, 4), (0, 0.1, 0.2, 0.3), 4.0]
)
def test_times_as_people_write_them(times):
    assert np.allclose(fit(single(), to.Hebbian(1.0), 0.3, times).simulation.t, [0, 0.1, 0.2, 0.3])


def test_training_goes_on_past_the_last_point():
    trainer = trainer_for(single())
    trainer.fit(2, times=[0.5])
    assert trainer.t == 2 and trainer.student.examples_seen == 200


@pytest.mark.parametrize(
    "problem", [ensemble, lambda: single(units=3), lambda: linear(noise_var=1.0)]
)
def test_the_test_error_scatters_about_eps_g(problem):
    result = fit(problem(), to.Hebbian(0.3), 2, 3, replicas=400, test_size=100).simulation
    assert_mean(result.eps_test - result.eps_g, 0)
    assert (result.eps_test.std("replica") > 0.01).all()


def test_a_seed_of_none_follows_torch():
    def seed_after(value):
        torch.manual_seed(value)
        return fit(single(), to.Hebbian(1.0), seed=None).seed

    assert seed_after(0) == seed_after(0) != seed_after(1)


@every_pair
def test_a_seeded_fit_leaves_torch_as_it_was(engine, backend, tmp_path):
    problem = ensemble(order="random")
    before = torch.get_rng_state(), torch.get_num_threads(), signal.getsignal(signal.SIGINT)
    fit(
        problem,
        to.Hebbian(1.0),
        engine=engine,
        backend=backend,
        test_size=5,
        theory="auto",
        replicas=16,
    )
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (torch.get_num_threads(), signal.getsignal(signal.SIGINT))
    assert torch.is_grad_enabled()


@every_pair
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradient_modes_change_nothing(mode, engine, backend):
    def run():
        torch.manual_seed(0)
        student, teacher = single(activation=torch.tanh)
        trainer = trainer_for(
            (student, teacher), to.GradientRule(1.0), engine=engine, backend=backend, theory=None
        )
        trainer.fit(0.5, times=2)
        return trainer.fit(1, times=2).simulation, student.weight

    plain = run()
    with mode():
        inside = run()
    assert plain[0].identical(inside[0]) and torch.equal(plain[1], inside[1])


def test_memory_does_not_grow_with_time():
    def peak(t_max):
        problem = ensemble(1000)
        tracemalloc.start()
        fit(problem, to.PerceptronRule(0.2), t_max, 11, replicas=16)
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    peak(1)
    assert peak(500) < peak(5) + 100_000  # a byte for each example would be 500,000


@pytest.mark.parametrize(
    ("progress", "is_terminal", "shown"),
    [(True, False, True), (None, True, True), (None, False, False), (False, True, False)],
)
def test_the_progress_bar(progress, is_terminal, shown, capsys, monkeypatch):
    monkeypatch.setattr("torchonline._support.messages._PATIENCE", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    fit(single(), to.Hebbian(1.0), 3, progress=progress)
    assert ("t = 3 of 3" in capsys.readouterr().err) == shown


class ForgetsToReturn(to.Hebbian):
    def shrinkage(self, s):
        pass


def with_weight(module, *shape):
    module.weight.data = torch.ones(shape)
    return module


def with_nan(module):
    module.weight.data[0, 0] = torch.nan
    return module


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"student": to.Student(99)}, "in_features=100.*in_features=99"),
        ({"student": to.Student(100, 2)}, "units=1.*units=2"),
        ({"student": to.Student(100).to("meta")}, "student is on the device meta"),
        ({"student": to.Teacher(100)}, "student must be a Student, got Teacher"),
        ({"student": with_nan(to.Student(100))}, "student.weight holds 1 NaN"),
        ({"teacher": with_nan(to.Teacher(100))}, "teacher.weight holds 1 NaN"),
        ({"student": to.Student(100).half()}, "torch.float32 or torch.float64"),
        ({"student": to.Student(100, spherical=True).initialize(to.Teacher(100), Q=0)}, "zero row"),
        ({"engine": "overlaps"}, "'auto', 'overlap', 'weights'; got 'overlaps'"),
        ({"backend": "numba"}, "'auto', 'compiled', 'torch'"),
        ({"theory": True}, "'auto', 'analytic', 'numeric', or None"),
        ({"replicas": 0}, "replicas must be a whole number of at least 1, got 0"),
        ({"seed": 0.5}, "seed must be a whole number"),
        ({"test_size": -1}, "test_size"),
        ({"test_size": 10**12}, "past the limit of 1,000,000,000"),
        ({"student": with_weight(to.Student(100), 100)}, r"\[units, in_features\], got \[100\]"),
        ({"student": with_weight(to.Student(100), 4, 1, 100)}, "for many runs, pass replicas="),
        ({"teacher": with_weight(to.Teacher(100), 100)}, r"teacher.weight must have the shape"),
        ({"rule": ForgetsToReturn(1.0)}, "shrinkage returned None"),
        ({"callbacks": [print]}, "subclass of Callback"),
        ({"watch": [to.Teacher(100)]}, "watch must be a dict"),
        ({"watch": {"a": to.Teacher(9)}}, r"watch\['a'\] has in_features=9"),
        ({"resume": True, "log_dir": None}, "needs the log_dir"),
        ({"log_dir": __file__}, "is a file"),
        ({"replicas": 1e12}, r"needs about [\d,.]+ GiB"),
        ({"replicas": 1e6, "times": 1e6}, r"1,000,000 points, needs about [\d,.]+ GiB"),
        (
            {"student": to.Student(9, 1000), "teacher": to.Teacher(9, 1000), "times": 3e5},
            "units=1,000",
        ),
        ({"times": 1e13}, "GiB"),
        ({"t_max": -1}, "t_max must be at least 0, got -1"),
        ({"t_max": np.nan}, "t_max must be a finite number"),
        ({"t_max": 1e20}, "the limit is"),
        ({"times": [-1, 0]}, "must not be negative"),
        ({"times": [0.5, 0.2]}, "strictly increase"),
        ({"times": [0, 1.1]}, "t_max=1"),
        ({"times": 0}, "count of points"),
        ({"times": []}, "non-empty"),
    ],
)
def test_bad_input_is_refused_before_any_file_is_made(changes, message, tmp_path):
    student, teacher = single()
    given = {
        "student": student,
        "teacher": teacher,
        "rule": to.Hebbian(1.0),
        "log_dir": tmp_path / "run",
    }
    given |= changes
    call = {"t_max": given.pop("t_max", 1), "times": given.pop("times", 5)}
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        to.Trainer(**given).fit(**call)
    assert not list(tmp_path.iterdir())


def test_a_failing_theory_blocks_training_only_when_it_was_asked_for(monkeypatch):
    monkeypatch.setattr("torchonline.training.prediction.mean_of", lambda *_: 1 / 0)
    result = fit(single(), to.Hebbian(1.0), theory="auto")
    assert result.theory is None and "ZeroDivisionError" in result.theory_note
    with pytest.raises(ZeroDivisionError):
        fit(single(), to.Hebbian(1.0), theory="analytic")
