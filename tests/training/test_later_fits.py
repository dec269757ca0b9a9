"""A trainer that goes on: later fits, task switches and copies."""

import copy
import pickle

import numpy as np
import pytest
import torch
from problems import (
    StopAt,
    assert_mean,
    ensemble,
    every_pair,
    linear,
    single,
    trainer_for,
)

import torchonline as to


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

    @pytest.mark.filterwarnings("ignore:No update takes place")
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
    @pytest.mark.filterwarnings("ignore:No update takes place")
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
