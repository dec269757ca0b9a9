import contextlib
import copy
import pickle
import signal
import tracemalloc

import numpy as np
import pytest
import torch
from problems import (
    Signalling,
    StopAt,
    assert_mean,
    ensemble,
    every_backend,
    every_pair,
    fit,
    linear,
    single,
)

import torchonline as to


def trainer_for(problem, rule=to.Hebbian(1.0), **options):  # noqa: B008
    return to.Trainer(*problem, rule, **{"seed": 1} | options)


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
    assert set(result.theory) == set(result.simulation) - {"eps_test"}
    assert result.simulation.eps_g.dims == ("replica", "t") and result.theory.eps_g.dims == ("t",)
    assert np.array_equal(result.theory.t, np.linspace(0, 2, 201))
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


class TestLaterFits:
    @every_pair
    def test_they_return_the_whole_history_on_one_theory(self, engine, backend):
        problem, rule = ensemble(400), to.PerceptronRule(1.0)
        whole = to.theory.solve(*problem, rule, [0, 1, 2, 3, 4])
        trainer = trainer_for(problem, rule, replicas=32, engine=engine, backend=backend)
        first, second = trainer.fit(2, times=3), trainer.fit(4, times=3)
        assert second.simulation.isel(t=slice(3)).identical(first.simulation)
        assert np.allclose(second.theory.eps_g, whole.eps_g, atol=1e-8)
        assert_mean(second.simulation.eps_g, whole.eps_g)

    def test_a_fit_to_the_same_time_changes_nothing(self):
        trainer = trainer_for(single())
        first, weight = trainer.fit(1), trainer.student.weight.clone()
        assert trainer.fit(1).simulation.identical(first.simulation)
        assert torch.allclose(trainer.student.weight, weight, atol=1e-7)

    def test_a_changed_student_restarts_every_replica(self):
        student, teacher = single()
        trainer = trainer_for((student, teacher), replicas=4)
        trainer.fit(1)
        student.initialize(teacher, R_J=-0.5)
        result = trainer.fit(1.001, times=1)
        assert np.allclose(result.simulation.R_J[:, -1], -0.5)
        assert result.theory.R_J[-1] == pytest.approx(-0.5, abs=0.002)

    def test_a_reset_student_does_not_meet_the_same_examples(self):
        trainer = trainer_for(single())
        start = copy.deepcopy(trainer.student.state_dict())
        trainer.fit(1, times=2)
        trainer.student.load_state_dict(start)
        errors = trainer.fit(2, times=2).simulation.eps_g.values[0]
        assert abs(errors[1] - errors[2]) > 1e-6

    @pytest.mark.parametrize("change", ["rule", "teacher", "in place", "dtype"])
    def test_each_replica_keeps_its_student(self, change):
        trainer = trainer_for(single(), replicas=4)
        trainer.fit(1)
        if change == "in place":
            trainer.teacher.weight.neg_()
        if change == "dtype":
            trainer.student.double()
        new = {"rule": {"rule": to.PerceptronRule(1.0)}, "teacher": {"teacher": to.Teacher(100)}}
        Q = trainer.fit(1.001, times=1, **new.get(change, {})).simulation.Q.values
        assert np.allclose(Q[:, -1], Q[:, -2], rtol=1e-12) and len(set(Q[:, -1])) == 4

    @pytest.mark.parametrize("engine", ["overlap", "weights"])
    @pytest.mark.parametrize("is_watched", [True, False])
    def test_the_theory_runs_on_across_a_switch(self, engine, is_watched):
        student, first = linear(500, 1, dtype=torch.float64)
        second = to.Teacher(500, activation="linear", dtype=torch.float64)
        second.weight += 0.6 * first.weight + 0.5 * student.weight.detach()
        watch = {"first": first} | ({"second": second} if is_watched else {})
        # The gradient rule's mean weight relaxes exponentially towards the teacher in use.
        mean = first.weight + np.exp(-0.5 * 2) * (student.weight.detach() - first.weight)
        mean = second.weight + np.exp(-0.5 * 3) * (mean - second.weight)
        trainer = trainer_for(
            (student, first), to.GradientRule(0.5), replicas=32, watch=watch, engine=engine
        )
        trainer.fit(2, times=3)
        result = trainer.fit(5, times=4, teacher=second)
        assert result.theory.R[-1] == pytest.approx(float(mean[0] @ second.weight[0]), abs=1e-7)
        for name in ("eps_g", "eps_watch", "Q"):
            assert_mean(result.simulation[name], result.theory[name])
        assert trainer.teacher is second

    def test_the_theory_runs_on_after_an_early_stop(self):
        problem, stop = single(), StopAt(1)
        whole = to.theory.solve(*problem, to.Hebbian(1.0), [0, 1, 2, 3])
        trainer = trainer_for(problem, callbacks=[stop])
        assert trainer.fit(5, times=6).theory.t.values.tolist() == [0, 1]
        stop.t = 99
        assert np.allclose(trainer.fit(3, times=3).theory.eps_g, whole.eps_g, atol=1e-8)

    def test_what_one_fit_lacks_is_nan_there(self):
        student, teachers = ensemble(count=3)
        trainer = trainer_for((student, teachers.truth))
        trainer.fit(1, times=2)
        trainer.fit(2, times=2, teacher=teachers)
        result = trainer.fit(3, times=2, rule=Still())
        assert result.simulation.R_BJ.notnull().all(["replica", "member"]).values.tolist() == [
            0,
            0,
            1,
            1,
        ]
        assert result.theory.eps_g.notnull().values.tolist() == [1, 1, 1, 0]
        assert "from t = 2" in result.theory_note

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            ({"t_max": 0.5}, "before the trainer's clock.*t_max=1.5"),
            ({"t_max": 2, "times": [0.5, 2]}, "between the trainer's clock"),
            ({"t_max": 2, "teacher": to.Teacher(99)}, "in_features=99"),
            ({"t_max": 2, "teacher": to.Teacher(100, 2)}, "2 outputs"),
            ({"t_max": 2, "rule": "hebbian"}, "instance of Rule"),
        ],
    )
    def test_a_refused_one_leaves_the_trainer_as_it_was(self, call, message):
        problem = single()
        trainer, twin = (trainer_for(copy.deepcopy(problem), replicas=4) for _ in range(2))
        trainer.fit(1), twin.fit(1)
        with pytest.raises((ValueError, TypeError), match=message):
            trainer.fit(**call)
        assert trainer.fit(2).simulation.identical(twin.fit(2).simulation)


class Still(to.StatefulRule):
    def initial_state(self, units):
        return torch.zeros(())

    def step(self, s, state):
        return 0 * s.field, state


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


@pytest.mark.parametrize(
    ("progress", "is_terminal", "shown"),
    [(True, False, True), (None, True, True), (None, False, False), (False, True, False)],
)
def test_the_progress_bar(progress, is_terminal, shown, capsys, monkeypatch):
    monkeypatch.setattr("torchonline.monitoring.progress._PATIENCE", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    fit(single(), to.Hebbian(1.0), 3, progress=progress)
    assert ("t = 3 of 3" in capsys.readouterr().err) == shown


def with_nan(module):
    module.weight.data[0, 0] = torch.nan
    return module


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"student": to.Student(99)}, "in_features=100.*in_features=99"),
        ({"student": to.Student(100, 2)}, "units=1.*units=2"),
        ({"student": to.Student(100).to("meta")}, "device cpu.*meta"),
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
        ({"callbacks": [print]}, "subclass of Callback"),
        ({"watch": [to.Teacher(100)]}, "watch must be a dict"),
        ({"watch": {"a": to.Teacher(9)}}, r"watch\['a'\] has in_features=9"),
        ({"resume": True, "log_dir": None}, "needs the log_dir"),
        ({"log_dir": __file__}, "is a file"),
        ({"replicas": 1e12}, r"needs about [\d,.]+ GiB"),
        ({"replicas": 1e6, "times": 1e6}, r"1,000,000 points, needs about [\d,.]+ GiB"),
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
    monkeypatch.setattr("torchonline.training.prediction.integrate", lambda *_: 1 / 0)
    result = fit(single(), to.Hebbian(1.0), theory="auto")
    assert result.theory is None and "ZeroDivisionError" in result.theory_note
    with pytest.raises(ZeroDivisionError):
        fit(single(), to.Hebbian(1.0), theory="analytic")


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


def test_a_new_rule_object_starts_with_a_fresh_state():
    def last_error(second_rate):
        torch.manual_seed(0)
        trainer = trainer_for(linear(20), to.TorchOptimizer(torch.optim.Adam, lr=0.01))
        trainer.fit(1, times=2)
        rule = second_rate and to.TorchOptimizer(torch.optim.Adam, lr=second_rate)
        return trainer.fit(2, times=2, rule=rule).simulation.eps_g.values[0, -1]

    assert last_error(0.01) == pytest.approx(last_error(0.01 + 1e-12), rel=1e-8)
    assert last_error(0.01) != pytest.approx(last_error(None), rel=1e-4)


@every_pair
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_branches_every_replica(duplicate, engine, backend):
    trainer = trainer_for(ensemble(), replicas=4, engine=engine, backend=backend)
    trainer.fit(1, times=3)
    branch = duplicate(trainer)
    theirs, ours = branch.fit(2, times=3), trainer.fit(2, times=3)
    assert ours.simulation.identical(theirs.simulation) and ours.theory.identical(theirs.theory)


def test_settings_cannot_be_assigned_in_vain():
    with pytest.raises(AttributeError, match=r"replicas is fixed.*new Trainer"):
        trainer_for(single()).replicas = 8
