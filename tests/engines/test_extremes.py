"""Every engine takes degenerate students, teachers and sizes, and replicas that diverge."""

import numpy as np
import pytest
import torch
from problems import Formula, every_backend, every_pair, fit, linear, single
from rule_cases import AllAtOnce

import torchonline as to


@every_pair
class TestJustWorks:
    def run(self, student, teacher, engine, backend, rule=to.PerceptronRule(1.0)):  # noqa: B008
        result = fit(
            (student, teacher), rule, 3, engine=engine, backend=backend, theory="auto", replicas=4
        )
        for dataset in (result.simulation, result.theory):
            assert all(np.isfinite(variable).all() for variable in dataset.values())
            assert (dataset.eps_g >= 0).all()
        return result.simulation.eps_g.values[0]

    @pytest.mark.parametrize("rule", [to.PerceptronRule(1.0), to.Hebbian(1.0)])
    def test_a_zero_student(self, rule, engine, backend):
        student, teacher = single(200)
        errors = self.run(student.initialize(teacher, Q=0), teacher, engine, backend, rule)
        assert errors[0] == 0.5 and errors[-1] < 0.3

    def test_a_student_equal_to_its_teacher(self, engine, backend):
        student, teacher = single()
        student.weight.data = teacher.weight.clone()
        assert self.run(student, teacher, engine, backend).max() < 1e-12

    def test_a_student_opposed_to_its_teacher(self, engine, backend):
        student, teacher = single()
        errors = self.run(student.initialize(teacher, R_J=-0.5), teacher, engine, backend)
        assert errors[0] == pytest.approx(2 / 3) and errors[-1] < 0.5

    @pytest.mark.parametrize(("count", "q"), [(1, None), (5, 1.0)])
    def test_degenerate_ensembles(self, count, q, engine, backend):
        teachers = to.EnsembleTeachers(to.Teacher(200), count, 0.9, q)
        assert self.run(to.Student(200), teachers, engine, backend)[-1] < 0.4


@pytest.mark.parametrize("n", [1, 2, 3])
def test_tiny_n_takes_the_weights_engine(n):
    result = fit((to.Student(n), to.Teacher(n)), to.Hebbian(1.0), 200, theory="auto")
    assert result.engine == "weights" and result.simulation.eps_g[0, -1] < 0.1
    assert result.theory.eps_g[-1] < 0.1
    with pytest.raises(ValueError, match=f"engine='overlap'.*in_features above 3, got {n}"):
        fit((to.Student(n), to.Teacher(n)), to.Hebbian(1.0), engine="overlap")


def test_more_teachers_than_dimensions():
    teachers = to.EnsembleTeachers(to.Teacher(4), 9, 0.8, construction="sign_flip")
    result = fit((to.Student(4), teachers), to.Hebbian(1.0), 5, theory="auto", test_size=10)
    assert np.isfinite(result.simulation.R_BJ).all() and np.isfinite(result.theory.R_BJ).all()


def test_auto_is_overlap_and_compiled():
    result = fit(single(), Formula(lambda s: s.target))
    assert (result.engine, result.backend) == ("overlap", "compiled")


@every_pair
def test_divergence_gives_nan_and_one_warning(engine, backend):
    student, teacher = linear()
    trainer = to.Trainer(
        student, teacher, to.DNP(1.0, 0.01), replicas=4, engine=engine, backend=backend, test_size=9
    )
    with pytest.warns(
        to.DivergenceWarning, match=r"4 of 4 replicas diverged, the first by t = \d"
    ) as caught:
        result = trainer.fit(16, times=17)
    assert len(caught) == 1
    for dataset in (result.simulation, result.theory):
        assert all(variable.sel(t=slice(15, None)).isnull().all() for variable in dataset.values())
        assert dataset.eps_g.sel(t=[0, 1]).notnull().all()
    assert student.weight.isnan().all()
    assert trainer.fit(16.1, times=2).simulation.eps_g[:, -1].isnull().all()


def test_a_replica_that_has_diverged_stays_nan_and_costs_no_other():
    class SometimesBursts(to.StatefulRule):
        def initial_state(self, units):
            return torch.zeros(1)

        def step(self, s, state):
            return 1e9 * (s.t == 0) * (s.target > 0) + 0 * s.field, state

        def shrinkage(self, s):
            return 5.0

    with pytest.warns(to.DivergenceWarning, match=r"t = 0\.1"):
        Q = fit(single(), SometimesBursts(), 5, [0, 0.1, 5], replicas=16).simulation.Q.values
    assert 0 < np.isnan(Q[:, 1]).sum() < 16
    assert np.array_equal(np.isnan(Q[:, 1]), np.isnan(Q[:, 2]))


@every_pair
def test_mixing_units_that_are_zero_or_diverge_cost_no_other_learner(engine, backend):
    class Swapping(to.Rule):
        """It only swaps its two units, of which one is zero. At `end` it turns them to NaN."""

        def __init__(self, end):
            self.end = end

        def modulation(self, s):
            return 0 * s.field

        def mixing(self, s):
            swap = s.N * (1 - 2 * torch.diag_embed(torch.ones_like(s.field)))
            return torch.where(s.t[..., None] > self.end, torch.nan, swap)

    teacher = linear(20, 2, dtype=torch.float64)[1]
    students = {name: linear(20, 2, dtype=torch.float64)[0] for name in ("lost", "swapped", "last")}
    students["swapped"].weight.data[1] = 0
    rules = {"lost": Swapping(0.2), "swapped": Swapping(9.0), "last": AllAtOnce(0.3)}
    options = {"engine": engine, "backend": backend, "replicas": 2}
    with pytest.warns(to.DivergenceWarning):
        Q = fit((students, teacher), rules, 1, [19 / 20, 1], **options).simulation.Q_matrix
    assert Q.sel(learner="lost").isnull().all() and Q.sel(learner="last").notnull().all()
    expected = [[np.diag([0, 1]), np.diag([1, 0])]] * 2
    np.testing.assert_allclose(Q.sel(learner="swapped"), expected, atol=1e-12)


@every_backend
def test_units_that_mixing_shrinks_keep_their_direction_until_it_is_nan(backend):
    class Fading(to.Rule):
        """Every example swaps the two units, and divides them by 100."""

        def modulation(self, s):
            return 0 * s.field

        def mixing(self, s):
            return s.N * (0.01 - 1.01 * torch.diag_embed(torch.ones_like(s.field)))

    student, teacher = single(20, 2, dtype=torch.float64)
    with pytest.warns(UserWarning, match="direction"):
        found = fit(
            (student.initialize(teacher, R_J=0.5), teacher), Fading(), 4, 5, backend=backend
        )
    np.testing.assert_allclose(found.simulation.eps_g[0], [1 / 3] * 4 + [np.nan])


def test_hebbian_growth_is_no_divergence():
    assert fit(single(10), to.Hebbian(100.0), 1e4).simulation.l[0, -1] > 5e5
