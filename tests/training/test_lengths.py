"""Students whose length leaves the range of their numbers."""

import numpy as np
import pytest
import torch
from problems import StopAt, assert_mean, assert_same_mean, ensemble, every_pair, fit, single

import torchonline as to


# Only the overlap engine has a kernel of its own for a large ensemble.
@pytest.mark.parametrize(("engine", "members"), [("overlap", 0), ("overlap", 40), ("weights", 0)])
@pytest.mark.usefixtures("without_error_estimate")
def test_a_shrinking_student_keeps_its_steady_error_and_its_rate(engine, members):
    """AdaTron does not depend on the length, so it goes on for ever as it does at t = 100."""
    modules = ensemble(50, members) if members else single(50, flip_prob=0.2)
    with pytest.warns(UserWarning, match="torch.float32"):
        trainer = to.Trainer(*modules, to.AdaTron(1), replicas=64, seed=1, engine=engine)
        result = trainer.fit(6000, times=[100, 500, 3300, 6000])
    errors, logs = result.simulation.eps_g, np.log(result.simulation.l.values[:, :3])
    assert_same_mean(errors.sel(t=6000), errors.sel(t=100))
    assert_same_mean((logs[:, 2] - logs[:, 1]) / 2800, (logs[:, 1] - logs[:, 0]) / 400)
    assert np.ptp(result.theory.eps_g.values) < 1e-4
    student, truth = modules[0], getattr(modules[1], "truth", modules[1])
    cosine = torch.cosine_similarity(student.weight.double(), truth.weight.double(), eps=1e-300)
    assert cosine.item() == pytest.approx(result.simulation.R_J[0, -1].item(), abs=1e-6)


def decay(rate):
    return to.WeightDecay(to.Hebbian(0.0), rate)


def at_cosine(R_J, units=1, **options):
    student, teacher = single(10, units, dtype=torch.float64, **options)
    return student.initialize(teacher, R_J), teacher


@every_pair
@pytest.mark.parametrize(("units", "kept"), [(1, 0.5), (2, 0.5), (1, 0.004)])
def test_decay_alone_keeps_the_direction_and_gives_the_true_length(engine, backend, units, kept):
    student, teacher = at_cosine(0.6, units)
    options = {"engine": engine, "backend": backend, "theory": None}
    observe = {
        "log_R": lambda o: o.R[..., 0, 0].log(),
        "cosine": lambda o: o.R[..., 0, 0] / o.Q[..., 0, 0].sqrt(),
    }
    trainer = to.Trainer(student, teacher, decay(10 * (1 - kept)), observe=observe, **options)
    examples = np.rint(np.array([-60, -130, -290]) / np.log10(kept))
    trainer.fit(examples[1] / 10, times=examples[:2] / 10)
    ours, lengths = (
        trainer.fit(examples[2] / 10, times=1).simulation.isel(replica=0),
        kept**examples,
    )
    np.testing.assert_allclose(ours.eps_g, np.arccos(0.6) / np.pi, rtol=1e-9)
    expected = {"R_J": 0.6, "cosine": 0.6, "l": lengths, "R": 0.6 * lengths, "Q": lengths**2}
    for name, value in (expected | {"log_R": np.log(0.6 * lengths)}).items():
        np.testing.assert_allclose(ours[name], value, rtol=1e-9)
    assert (student.weight[0] / lengths[-1]).norm().item() == pytest.approx(1)


@every_pair
def test_a_held_row_grows_back_from_its_true_length(engine, backend):
    class DownAndUp(to.Hebbian):
        def shrinkage(self, s):
            return torch.where(s.t < 150, 5.0, -10.0)  # halves it, and then doubles it

    result = fit(at_cosine(0.6), DownAndUp(0.0), 300, 3, engine=engine, backend=backend)
    np.testing.assert_allclose(result.simulation.Q, [[1, 0, 1]], rtol=1e-9)


@every_pair
def test_the_mean_weights_and_an_average_follow_the_longer_row(engine, backend):
    (fast, teacher), slow = at_cosine(0.9), to.Student(10, dtype=torch.float64)
    students = {"fast": fast, "slow": slow.initialize(teacher, 0.2)}
    rules = {"fast": to.Averaged(decay(6.0), 0.01), "slow": decay(5.0)}
    options = {"vote": list(students), "engine": engine, "backend": backend}
    with pytest.warns(UserWarning, match="torch.float64"):
        end = fit((students, teacher), rules, 150, 1, **options).simulation.isel(replica=0, t=0)
    expected = np.arccos([0.2, 0.9, 0.9, 0.2]) / np.pi
    np.testing.assert_allclose([end.eps_mean, end.eps_average[0], *end.eps_g], expected, rtol=1e-9)


def test_another_rule_takes_over_from_the_true_length(tmp_path, without_pictures):
    def run(folder, *callbacks):
        torch.manual_seed(0)
        options = {"log_dir": folder, "resume": True, "callbacks": callbacks, "theory": None}
        trainer = to.Trainer(*at_cosine(0.6), decay(5.0), seed=1, **options)
        trainer.fit(30, times=4)
        late = to.Scheduled(to.Hebbian(1.0), lambda t: 1.0 * (t > 31))
        return callbacks or trainer.fit(40, times=[31, 40], rule=late).simulation

    run(tmp_path / "broken", StopAt(15))
    resumed = run(tmp_path / "broken")
    assert resumed.identical(run(tmp_path / "whole"))
    np.testing.assert_allclose(resumed.l[0, :-1], 0.5 ** np.array([0, 100, 200, 300, 300]))


@every_pair
@pytest.mark.parametrize("activation", ["sign", "linear"])
def test_a_row_that_cannot_be_held_is_right_until_it_is_nan(activation, engine, backend):
    """f does not scale with the row. It falls more slowly than the decay, and so sets Q."""
    rule = to.WeightDecay(to.Scheduled(to.Hebbian(1.0), lambda t: torch.exp(-3 * t)), 6.0)
    options = {"engine": engine, "backend": backend, "replicas": 64}
    with pytest.warns(UserWarning, match="lost its direction|torch.float64") as caught:
        ours = fit(at_cosine(0.6, activation=activation), rule, 140, [10, 100, 140], **options)
    Q, end = ours.simulation.Q * np.exp(6 * ours.simulation.t[:2]), ours.simulation.isel(t=-1)
    assert_same_mean(Q[:, 0], Q[:, 1])
    assert end.R_J.isnull().all() and "lost its direction" in str(caught[0].message)
    np.testing.assert_allclose(end.eps_g, np.nan if activation == "sign" else 0.5)


def test_a_row_that_creeps_out_of_zero_is_nan_until_it_can_be_measured():
    student, teacher = single(50)
    rule = to.Scheduled(to.Hebbian(1.0), lambda t: torch.exp(-((t - 30) ** 2)))
    with pytest.warns(UserWarning, match="at first too short"):
        result = fit((student.initialize(teacher, Q=0), teacher), rule, 40, [0, 8, 40])
    first, creeping, last = result.simulation.eps_g.values[0]
    assert first == 0.5 and np.isnan(creeping) and 0.1 < last < 0.4


def test_a_direction_that_a_singular_matrix_hides_stops_a_later_fit():
    mixing = torch.randn(10, 3, dtype=torch.float64)
    inputs = to.GaussianInputs(mixing @ mixing.T / mixing.square().sum() * 10)
    student, teacher = single(10, flip_prob=0.3, dtype=torch.float64)
    trainer = to.Trainer(student, teacher, to.AdaTron(1.0), inputs=inputs, seed=1, theory=None)
    with pytest.warns(UserWarning, match="no later one can go on"):
        assert trainer.fit(100, times=[0]).simulation.R_J.notnull().all()
    with pytest.raises(ValueError, match="rounding of the other directions"):
        trainer.fit(101)


@pytest.mark.parametrize("Q", [1e80, 1e-100])
def test_a_start_that_the_dtype_cannot_hold_is_refused(Q):
    student, teacher = single()
    with pytest.raises(ValueError, match="float32 cannot hold"):
        student.initialize(teacher, Q=Q)
    student, teacher = single(dtype=torch.float64)
    start = fit((student.initialize(teacher, 0.5, Q), teacher), to.AdaTron(1)).simulation.isel(t=0)
    np.testing.assert_allclose([start.Q, start.R_J], [[Q], [0.5]], rtol=1e-9)


def test_a_start_that_float64_cannot_square_is_refused():
    student, teacher = single(dtype=torch.float64)
    with pytest.raises(ValueError, match="whose squares float64 cannot compute with"):
        fit((student.initialize(teacher, Q=1e-300), teacher), to.AdaTron(1))


def test_the_test_error_of_a_very_long_student():
    student, teacher = single(dtype=torch.float64)
    modules = student.initialize(teacher, 0.5, 1e240), teacher
    result = fit(modules, to.Hebbian(0.0), replicas=16, test_size=500, times=1)
    assert_mean(result.simulation.eps_test, 1 / 3)


def test_a_weight_of_one_axis_is_refused_wherever_it_is_first_used():
    student, teacher = single()
    teacher.weight = teacher.weight[0]
    for use in (student.initialize, lambda truth: to.EnsembleTeachers(truth, 2, 0.5)):
        with pytest.raises(ValueError, match=r"must have the shape.*w\[None\]"):
            use(teacher)
