"""The compiled overlap engine's blocks of examples: the same law, and no trace of the pauses."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from problems import Formula, StopAt, assert_mean, assert_same_mean, ensemble, fit, linear
from test_engines import assert_same_law, plain_dnp, rows

import torchonline as to
from torchonline.engines.compiled import overlap, spec


def spec_of(trainer):
    return trainer._last_run.engine._spec


@pytest.mark.parametrize("wide", [4, 8, 16])
def test_a_lone_replica_leaves_the_lanes_to_its_units(wide):
    assert overlap._widths(wide, range(1)) == [(range(1), 1)]
    assert overlap._widths(wide, range(wide + 1))[-1] == (range(wide, wide + 1), 1)


@pytest.mark.parametrize(("units", "n"), [(4, 20), (5, 21), (9, 40)])
def test_appended_columns_give_the_law_of_plain_weights(units, n):
    student, teacher = linear(n, units, dtype=torch.float64)
    first, truth, count = rows(student), rows(teacher), 3000
    trainer = to.Trainer(student, teacher, to.DNP(0.05, 0.01), replicas=count, seed=0, theory=None)
    end = trainer.fit(27 / n, times=2).simulation.isel(t=-1)
    assert spec_of(trainer).appended
    plain = plain_dnp(np.stack([first] * count), truth, 27, np.random.default_rng(0))
    for ours, theirs in ((end.Q_matrix, plain @ plain.mT), (end.R_matrix, plain @ truth.T)):
        for i, j in ((0, 0), (units - 1, units - 1), (1, units - 1)):
            assert_same_law(ours.values[:, i, j], theirs[:, i, j])


def wide_rule():
    """It reads each unit's Q and R, which must include the updates that are still delayed."""
    return Formula(lambda s: (s.target - s.output) / (1 + s.Q) + 0.3 * s.R * s.field.tanh())


@pytest.mark.parametrize(("units", "decay", "spherical"), [(8, 2.0, False), (21, 0.0, True)])
def test_delayed_updates_change_only_the_rounding(units, decay, spherical, monkeypatch):
    """Both steps draw the same numbers. The second fit begins between two delayed updates."""

    def run():
        torch.manual_seed(0)
        problem = linear(100, units, spherical=spherical, dtype=torch.float64)
        rule = to.WeightDecay(wide_rule(), decay) if decay else wide_rule()
        trainer = to.Trainer(*problem, rule, replicas=1, seed=1, theory=None)
        trainer.fit(0.07, times=2)
        return trainer.fit(1.5, times=[0.09, 0.7, 1.5]).simulation, spec_of(trainer).delays

    delayed, delays = run()
    monkeypatch.setattr(overlap, "in_blocks", lambda *x: replace(spec.in_blocks(*x), delays=False))
    at_once, still_delays = run()
    assert delays and not still_delays
    for name in ("Q_matrix", "R_matrix"):
        np.testing.assert_allclose(delayed[name], at_once[name], rtol=0, atol=1e-12)


def test_many_units_that_start_equal_stay_so():
    like = {"activation": "erf", "readout": "sum", "dtype": torch.float64}
    student, teacher = to.Student(100, 13, **like), to.Teacher(100, 3, **like)
    student.weight.data[:] = student.weight.data[0].clone()
    Q = fit((student, teacher), to.GradientRule(0.3), 5, 2).simulation.Q_matrix.values[0, -1]
    assert (Q[0, 0] == Q).all()


def own_rule():
    """It needs the truth's and the member's field, and the student's length, in every block."""
    return Formula(lambda s: s.target * (s.target * s.field <= 0.3 * s.Q) + 0.2 * s.R * s.field)


@pytest.mark.parametrize(("count", "n", "Q"), [(13, 20, 1.0), (43, 50, 0.0)])
def test_blocks_of_members_give_the_law_of_plain_weights(count, n, Q, monkeypatch):
    monkeypatch.setattr(spec, "_MANY_MEMBERS", 13)
    truth = to.Teacher(n, orthonormal=True, dtype=torch.float64)
    teachers = to.EnsembleTeachers(truth, count, np.linspace(0.2, 0.9, count))
    student = to.Student(n, dtype=torch.float64).initialize(teachers, Q=Q)
    replicas, stops, generator = (
        6000,
        [4, 10, count + 6, count + 7, 2 * count],
        np.random.default_rng(0),
    )
    weight, members, plain = np.tile(rows(student), (replicas, 1)), rows(teachers)[:, 0], []
    for example in range(stops[-1]):
        x = generator.standard_normal((replicas, n))
        label, u = np.sign(x @ members[example % count]), (weight * x).sum(1)
        f = label * (label * u <= 0.3 * (weight**2).sum(1)) + 0.2 * (weight @ rows(truth)[0]) * u
        weight = (1 - 0.1 / n) * weight + f[:, None] * x / n
        plain += [weight] * (example + 1 in stops)
    plain = np.stack(plain, 1)

    rule = to.WeightDecay(own_rule(), 0.1)
    trainer = to.Trainer(student, teachers, rule, replicas=replicas, seed=0, theory=None)
    ours = trainer.fit(stops[-1] / n, times=np.array(stops) / n).simulation
    assert spec_of(trainer).members
    R, lengths = plain @ rows(truth)[0], np.linalg.norm(plain, axis=-1)
    pairs = [(ours.R.values, R), (ours.l.values, lengths)]
    pairs += [(ours.R_BJ.values[..., k], plain @ members[k] / lengths) for k in (0, 11, count - 1)]
    for first, second in pairs:
        for index in range(len(stops)):
            assert_same_law(first[:, index], second[:, index])
        assert_same_mean(*((x[:, 4] - x[:, 1]) ** 2 for x in (first, second)))
        assert_same_mean(*(np.diff(x) ** 2 for x in (first, second)))  # also inside one block


def test_fits_that_share_a_block_of_members_move_independently():
    """One Hebbian example moves the overlap with a member that is not shown by σ y/N."""
    student, teachers = ensemble(100, 40)
    trainer = to.Trainer(student, teachers, to.Hebbian(1.0), replicas=3000, seed=1, theory=None)
    for stop in (0.02, 0.04, 0.06):
        ours = trainer.fit(stop, times=[stop - 0.01, stop]).simulation
    assert spec_of(trainer).members
    overlaps = (ours.R_BJ * ours.l).values[..., -1]
    steps = 100 * np.diff(overlaps)
    mean = 0.49 * (2 / np.pi) ** 0.5
    assert_mean(steps**2, 1)
    assert_mean(steps[:, 1:] * steps[:, :-1], mean**2)


def test_a_student_reaches_equal_members_that_are_not_the_truth():
    """Its rest outside their span is then far too small for a difference of squares."""
    like = {"activation": "linear", "dtype": torch.float64}
    student, teachers = to.Student(60, **like), to.EnsembleTeachers(to.Teacher(60, **like), 40, 0.6)
    teachers.weight[:] = teachers.weight[0].clone()
    fit((student, teachers), to.GradientRule(0.5), 100, 2, replicas=400)
    np.testing.assert_allclose(rows(student), rows(teachers)[0], rtol=0, atol=1e-13)


def test_tiny_errors_keep_their_digits_among_many_members():
    truth = to.Teacher(60, activation="linear", orthonormal=True, dtype=torch.float64)
    student = to.Student(60, activation="linear", dtype=torch.float64).initialize(truth)
    problem = student, to.EnsembleTeachers(truth, 40, 1.0)
    errors = fit(problem, to.GradientRule(0.5), 60, 2, replicas=400).simulation.eps_g[:, -1]
    assert_mean(errors / (1 - 1 / 60 + 0.25 * 62 / 60**2) ** 3600, 1)


BLOCKED = {
    "columns": (lambda: linear(100, 5), to.Momentum(to.DNP(0.05, 0.01), 0.0)),
    "columns and a readout": (
        lambda: linear(100, 3, readout="sum"),
        to.Averaged(to.GradientRule(0.1, readout_eta=0.1), 1.0),
    ),
    "delayed updates": (lambda: linear(100, 13), to.WeightDecay(wide_rule(), 0.1)),
    "members": (lambda: ensemble(100, 43), own_rule()),
}


def trainer(case, replicas=5, **options):
    torch.manual_seed(0)
    problem, rule = BLOCKED[case]
    return to.Trainer(*problem(), rule, replicas=replicas, seed=1, theory=None, **options)


@pytest.mark.parametrize("case", BLOCKED)
def test_the_bits_depend_neither_on_the_points_nor_on_the_other_replicas(case):
    whole = trainer(case, 29).fit(1.07, times=108).simulation
    for replicas in (1, 3):
        few = trainer(case, replicas).fit(1.07, times=whole.t.values[[53, 107]]).simulation
        assert few.identical(whole.isel(replica=slice(replicas), t=[53, 107]))


@pytest.mark.parametrize("case", BLOCKED)
def test_a_run_that_is_stopped_inside_a_block_resumes_to_the_bit(case, tmp_path, without_pictures):
    times = [0.13, 0.29, 0.5]
    whole = trainer(case).fit(0.5, times=times).simulation
    stopped = trainer(case, log_dir=tmp_path, callbacks=[StopAt(0.2)])
    stopped.fit(0.5, times=times)
    engine = pickle.loads(pickle.dumps(stopped._last_run.engine)) if "columns" in case else None
    resumed = trainer(case, log_dir=tmp_path, resume=True).fit(0.5, times=times).simulation
    assert stopped.t == 0.29 and resumed.identical(whole)
    if engine is not None:
        np.testing.assert_array_equal(engine.advance([50]).Q[0, :, 0], whole.Q_matrix[:, -1, 0, 0])


@pytest.mark.parametrize("case", BLOCKED)
def test_a_replica_that_turns_nan_costs_no_other(case):
    def run(poison):
        torch.manual_seed(0)
        rule = Formula(
            lambda s: torch.where(s.rand(1) < 0.01 * (s.t > 0), poison, 0.1 - 0.1 * s.field)
        )
        return fit(BLOCKED[case][0](), rule, 0.5, 2, replicas=16).simulation.Q.values[:, -1]

    with pytest.warns(to.DivergenceWarning):
        poisoned = run(torch.nan)
    is_spared = np.isfinite(poisoned)
    assert 0 < is_spared.sum() < 16
    np.testing.assert_array_equal(poisoned[is_spared], run(0.0)[is_spared])
