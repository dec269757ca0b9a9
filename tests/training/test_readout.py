"""A trained second layer, on every engine."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from problems import Formula, StopAt, assert_mean, assert_same_mean, every_pair, fit, single
from scipy import special

import torchonline as to

pytestmark = pytest.mark.usefixtures("without_pictures")

SIZE, ETA, READOUT_ETA = 20, 0.5, 1.5
BOTH = to.GradientRule(ETA, readout_eta=READOUT_ETA)


def committee(readout=(0.5, -0.2, 0.1)):
    generator = torch.Generator().manual_seed(3)
    like = {"activation": "erf", "generator": generator}
    teacher = to.Teacher(SIZE, 2, readout=[1.0, -1.5], noise_var=0.04, **like)
    return to.Student(SIZE, 3, readout=readout, **like), teacher


def erf(u):
    return special.erf(u / 2**0.5)


@pytest.fixture(scope="module")
def plain_loop():
    """Backpropagation on real weights, for t = 4. eps_g is counted on fresh inputs."""
    student, teacher = committee()
    rng, replicas = np.random.default_rng(0), 2000
    B, w = teacher.weight.double().numpy(), teacher.readout.double().numpy()
    W = np.tile(student.weight.detach().double().numpy(), (replicas, 1, 1))
    v = np.tile(student.readout.double().numpy(), (replicas, 1))
    for _ in range(4 * SIZE):
        x = rng.standard_normal((replicas, SIZE))
        u = np.einsum("rkn,rn->rk", W, x)
        error = erf(x @ B.T) @ w + 0.2 * rng.standard_normal(replicas) - (erf(u) * v).sum(1)
        slope = v * (2 / np.pi) ** 0.5 * np.exp(-(u**2) / 2)
        W += ETA / SIZE * (error[:, None] * slope)[..., None] * x[:, None]
        v += READOUT_ETA / SIZE * error[:, None] * erf(u)
    x = rng.standard_normal((replicas, 200, SIZE))
    gaps = erf(x @ B.T) @ w - (erf(x @ W.mT) * v[:, None]).sum(-1)
    return {
        "readout": v,
        "R_matrix": W @ B.T,
        "Q_matrix": W @ W.mT,
        "eps_g": 0.5 * (gaps**2).mean(1),
    }


@every_pair
def test_both_layers_learn_as_in_a_plain_loop(engine, backend, plain_loop):
    student, teacher = committee()
    options = {"engine": engine, "backend": backend, "test_size": 200}
    last = fit((student, teacher), BOTH, 4, 2, replicas=2000, **options).simulation.isel(t=-1)
    for name, expected in plain_loop.items():
        assert_same_mean(last[name], expected)
    assert_same_mean(last.readout.var("unit"), plain_loop["readout"].var(1))
    assert_mean(last.eps_test - last.eps_g, 0)
    assert last.readout.dims == ("replica", "unit")
    np.testing.assert_allclose(student.readout, last.readout[0], rtol=1e-6)


@dataclass(frozen=True)
class Own(to.StatefulRule):
    """BOTH, written with s.hidden and s.readout. Its state counts the examples."""

    def initial_state(self, units):
        return torch.zeros(1)

    def error(self, s):
        return s.target - (s.hidden * s.readout).sum(-1, keepdim=True)

    def step(self, s, state):
        return ETA * self.error(s) * s.slope, state + 1

    def readout_change(self, s):
        return READOUT_ETA * self.error(s) * s.hidden


@every_pair
def test_a_users_stateful_rule_trains_it_alike_and_shows_its_state(engine, backend):
    own, built_in = (
        fit(committee(), rule, 2, 3, replicas=2, engine=engine, backend=backend).simulation
        for rule in (Own(), BOTH)
    )
    np.testing.assert_allclose(own.readout, built_in.readout, rtol=1e-9)
    assert own.rule_state.values[1, :, 0].tolist() == [0, SIZE, 2 * SIZE]
    assert "rule_state" not in built_in


def test_a_schedule_scales_it_and_weight_decay_leaves_it_alone():
    halved = to.GradientRule(ETA / 2, readout_eta=READOUT_ETA / 2)
    scheduled = to.Scheduled(BOTH, lambda t: 0.5 + 0 * t)
    first, second = (fit(committee(), rule).simulation.readout for rule in (halved, scheduled))
    np.testing.assert_allclose(first, second, rtol=1e-9)
    one_step = {"t_max": 1 / SIZE, "times": 1}
    bare, decayed = (
        fit(committee(), rule, **one_step).simulation for rule in (BOTH, to.WeightDecay(BOTH, 5))
    )
    assert np.array_equal(bare.readout, decayed.readout) and decayed.Q < 0.8 * bare.Q


@every_pair
def test_it_resumes(engine, backend, tmp_path):
    options = {"replicas": 3, "engine": engine, "backend": backend}
    whole, modules = fit(committee(), BOTH, **options), committee()
    options |= {"log_dir": tmp_path, "resume": True}
    fit(committee(), BOTH, callbacks=[StopAt(0.5)], **options)
    assert fit(modules, BOTH, **options).simulation.identical(whole.simulation)
    assert to.load(tmp_path).simulation.identical(whole.simulation)
    # As when a notebook's cell is run again, on the trained student.
    assert fit(modules, BOTH, **options).simulation.identical(whole.simulation)
    with pytest.raises(ValueError, match=r"student\.readout was"):
        fit(committee(readout="mean"), BOTH, **options)


def test_each_replica_keeps_its_readout_into_later_fits_unless_the_user_sets_it():
    student, teacher = committee()
    trainer = to.Trainer(student, teacher, to.GradientRule(ETA), replicas=3, seed=1, theory=None)
    assert "readout" not in trainer.fit(1, times=2).simulation
    trainer.fit(2, times=1, rule=BOTH)
    readout = trainer.fit(3, times=1, rule=to.GradientRule(ETA)).simulation.readout
    np.testing.assert_allclose(readout.sel(t=[0, 1]), [[[0.5, -0.2, 0.1]] * 2] * 3, rtol=1e-6)
    assert np.array_equal(readout.sel(t=3), readout.sel(t=2))
    assert len(np.unique(readout.sel(t=3))) == 9
    student.readout.fill_(2.0)
    assert (trainer.fit(4, times=1).simulation.readout.sel(t=4) == 2).all()


def test_a_trained_readout_that_the_user_edits_restarts_every_replica():
    """Replica 0's readout would not fit the other replicas' weights."""
    student, teacher = committee()
    trainer = to.Trainer(student, teacher, BOTH, replicas=3, seed=1, theory=None)
    trainer.fit(5, times=2)
    student.readout[0] *= 1.001
    errors = trainer.fit(6, times=1, rule=to.GradientRule(0.0)).simulation.eps_g
    np.testing.assert_allclose(errors.sel(t=6), float(errors.sel(t=5)[0]), rtol=0.02)


def test_the_modules_readout_may_not_be_read_once_the_replicas_have_their_own():
    student, teacher = committee()
    trainer = to.Trainer(student, teacher, BOTH, replicas=3, seed=1, theory=None)
    trainer.fit(1, times=2)
    with pytest.raises(ValueError, match=r"reads student\.readout.*s\.readout"):
        trainer.fit(2, rule=Formula(lambda s: s.target * student.readout))


def test_a_users_wrapper_that_drops_the_change_warns():
    @dataclass(frozen=True)
    class Clipped(to.Rule):
        rule: to.Rule

        def modulation(self, s):
            return self.rule.modulation(s).clamp(-1, 1)

    with pytest.warns(UserWarning, match="would train the readout.*readout_change"):
        to.Trainer(*committee(), Clipped(to.WeightDecay(BOTH, 0.1)))
    to.Trainer(*committee(), Clipped(to.GradientRule(ETA)))  # a warning would be an error


def test_a_state_too_large_to_record_is_left_out_with_a_warning(monkeypatch):
    monkeypatch.setattr("torchonline.training.run.MOST_STATE_NUMBERS", 9)
    with pytest.warns(UserWarning, match="no rule_state"):
        assert "rule_state" not in fit(committee(), Own(), replicas=2).simulation


def test_a_sweep_from_a_fixed_to_a_trained_readout():
    def make(rate):
        rule = to.GradientRule(ETA, readout_eta=rate)
        return to.Trainer(*committee(), rule, replicas=2, seed=1, theory=None)

    readout = to.sweep(make, {"rate": [0.0, READOUT_ETA]}, t_max=1, times=5).simulation.readout
    np.testing.assert_allclose(readout.sel(rate=0.0, t=1), [[0.5, -0.2, 0.1]] * 2, rtol=1e-6)
    assert np.array_equal(
        readout.sel(rate=READOUT_ETA), make(READOUT_ETA).fit(1, times=5).simulation.readout
    )


def test_a_readout_that_the_teacher_shares_stays_the_teachers():
    student, teacher = single(SIZE, 2, activation="erf", readout="sum")
    student.readout = teacher.readout
    fit((student, teacher), BOTH)
    assert teacher.readout.tolist() == [1, 1] != student.readout.tolist()


def test_a_readout_that_explodes_counts_as_diverged():
    with pytest.warns(to.DivergenceWarning):
        result = fit(committee(), to.GradientRule(0.0, readout_eta=100.0), 5)
    assert result.simulation.eps_g[0, -1].isnull()


@pytest.mark.parametrize("is_assigned", [False, True])
def test_a_parameter_that_is_left_alone_warns_once(is_assigned):
    parameter = torch.nn.Parameter(torch.tensor([0.5, -0.2, 0.1]))
    student, teacher = committee("sum" if is_assigned else parameter)
    if is_assigned:
        student.readout = parameter
    with pytest.warns(UserWarning, match="readout_eta") as caught:
        trainer = to.Trainer(copy.deepcopy(student), teacher, to.GradientRule(ETA), theory=None)
        trainer.fit(0.1)
        trainer.fit(0.2)
    assert len(caught) == 1
    trained = fit((student, teacher), BOTH).simulation.readout[0, -1]
    np.testing.assert_allclose(student.readout.detach(), trained, rtol=1e-6)


@dataclass(frozen=True)
class Changing(to.Rule):
    change: object

    def modulation(self, s):
        return s.slope

    def readout_change(self, s):
        return self.change(s)


@pytest.mark.parametrize(
    ("readout", "rule", "message"),
    [
        (None, BOTH, "the student has none.*readout='sum'"),
        (None, Changing(lambda s: s.readout), "reads s.readout, but the student has none"),
        ("sum", Changing(lambda s: s.target), r"of s.readout, here \[\d+, 2\]; got \[\d+, 1\]"),
        ("sum", Changing(lambda s: None), "must return a tensor.*got None"),
        ("sum", Changing(lambda s: 0.1), "must return a tensor.*got 0.1"),
        ("sum", Changing(lambda s: s.hidden / s.t), r"NaN or infinity \(in its readout_change\)"),
        ("sum", Changing(lambda s: s.hidden - s.hidden.mean()), "reduces over the batch"),
    ],
)
def test_a_bad_change_is_refused_before_anything_is_logged(readout, rule, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fit(single(SIZE, 2, activation="erf", readout=readout), rule, log_dir=tmp_path / "run")
    assert not list(tmp_path.iterdir())
