"""Slow variables, `s.Q_matrix` and the mixing in the theory, against equations written here."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from problems import assert_mean
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import approx_fprime, minimize, root

import torchonline as to
from torchonline.theory import (
    NoTheory,
    fixed_point,
    optimal_schedule,
    rates,
    solve,
    stability_limit,
)

TIMES = [0.5, 2.0, 6.0]
LINEAR = {"activation": "linear", "dtype": torch.float64}


def written(**methods):
    """A rule with these methods, which are functions of the signals or of the number of units."""
    return type("Written", (to.Rule,), {k: staticmethod(v) for k, v in methods.items()})()


def error(s):
    return s.target - s.output


def linear_pair(size=400, units=1, noise_var=0.25):
    """One unit starts at R = 0 and Q = 1. Several start at random."""
    teacher = to.Teacher(size, units, orthonormal=True, noise_var=noise_var, **LINEAR)
    student = to.Student(size, units, **LINEAR)
    return student.initialize(teacher, R_J=0.0, Q=1.0) if units == 1 else student, teacher


def integrated(velocity, start, times=TIMES):
    return solve_ivp(velocity, (0, times[-1]), start, "DOP853", times, rtol=1e-11, atol=1e-13).y


@dataclass(frozen=True)
class AdaGrad(to.Rule):
    eta: float = 1.0

    def initial_state(self, units):
        return torch.ones(1)

    def modulation(self, s):
        return self.eta * error(s) / s.state.sqrt()

    def state_change(self, s):
        return error(s) ** 2


def adagrad(t, y, factor=1.0):
    """The rates of D = 2 eps_g and of the state."""
    D, b = y
    return -2 * factor * D / b**0.5 + factor**2 * (D + 0.25) / b, D + 0.25


def test_adagrad_meets_its_equations():
    D, b = integrated(adagrad, [2, 1], [1, 10])
    curve = solve(*linear_pair(), AdaGrad(), [1, 10])
    assert curve.eps_g[-1] == pytest.approx(0.032709, abs=1e-6)
    np.testing.assert_allclose([curve.eps_g, curve.rule_state[:, 0]], [D / 2, b], 1e-7)
    assert "readout" not in curve


def overlaps(student, teacher):
    W, B = student.weight.detach().numpy(), teacher.weight.numpy()
    return np.r_[(W @ B.T).ravel(), (W @ W.T).ravel()]


SHEAR = torch.tensor([[0.0, 0.3], [-0.1, 0.0]], dtype=torch.float64)
DECORRELATING = written(
    modulation=lambda s: 0.5 * error(s),
    mixing=lambda s: (
        0.4 * (torch.eye(2) - s.Q_matrix)
        + SHEAR
        - 0.2 * s.field[..., None] * s.target[..., None, :]
    ),
    shrinkage=lambda s: 0.1,
)


def decorrelating(t, y, factor=1.0):
    """The rates of R and Q under that rule, for orthonormal teachers with the noise 0.25."""
    (R, Q), one, eta = y.reshape(2, 2, 2), np.eye(2), 0.5 * factor
    A = 0.4 * (one - Q) + SHEAR.numpy() - 0.2 * R - 0.1 * one
    half = eta * (R.T - Q) + A @ Q
    noise = eta**2 * (1.25 * one - R - R.T + Q)
    return np.r_[(eta * (one - R) + A @ R).ravel(), (half + half.T + noise).ravel()]


def flat(curve):
    return np.hstack([x.values.reshape(-1, 4) for x in (curve.R_matrix, curve.Q_matrix)])


def test_a_mixing_that_reads_the_overlaps_meets_its_equations():
    pair = linear_pair(12, 2)
    expected = integrated(decorrelating, overlaps(*pair)).T
    np.testing.assert_allclose(flat(solve(*pair, DECORRELATING, TIMES)), expected, atol=1e-7)


def assert_runs_follow(result, *names):
    """At the last time."""
    for name in names:
        runs = result.simulation[name].isel(t=-1)
        assert_mean(runs, result.theory[name].isel(t=-1))


def test_runs_of_adagrad_follow_it_through_a_later_fit():
    trainer = to.Trainer(*linear_pair(1000), AdaGrad(), replicas=64, seed=0)
    trainer.fit(4)
    result = trainer.fit(10)
    assert result.theory.eps_g[-1] == pytest.approx(0.032709, abs=1e-6)
    assert_runs_follow(result, "eps_g", "rule_state")


def test_a_constant_state_and_a_zero_mixing_change_nothing_and_a_diagonal_one_is_shrinkage():
    pair, decay = linear_pair(12, 2), lambda s: 0.3 * s.field**2
    plain = flat(solve(*pair, to.GradientRule(0.5), TIMES))
    idle = written(
        initial_state=lambda units: torch.tensor([0.5, 7, 0]),
        modulation=lambda s: s.state[..., :1] * error(s),
        mixing=lambda s: 0 * s.Q_matrix,
    )
    curve = solve(*pair, idle, TIMES)
    np.testing.assert_allclose(flat(curve), plain, atol=1e-7)
    assert (curve.rule_state == [0.5, 7, 0]).all()
    diagonal = written(modulation=error, mixing=lambda s: -decay(s)[..., None] * torch.eye(2))
    shrinking = written(modulation=error, shrinkage=decay)
    np.testing.assert_allclose(*(flat(solve(*pair, x, TIMES)) for x in (diagonal, shrinking)), 1e-7)


def test_a_built_in_rule_with_a_mixing_added_loses_its_closed_form():
    class Mixed(to.GradientRule):
        mixing, shrinkage = staticmethod(DECORRELATING.mixing), staticmethod(lambda s: 0.04)

    pair = linear_pair(12, 2)
    rule = to.Scheduled(to.WeightDecay(Mixed(0.5), 0.06), lambda t: 1 / (1 + t))
    expected = integrated(lambda t, y: decorrelating(t, y, 1 / (1 + t)), overlaps(*pair)).T
    np.testing.assert_allclose(flat(solve(*pair, rule, TIMES)), expected, atol=1e-7)
    with pytest.raises(NoTheory, match="not their subclasses"):
        solve(*pair, rule, TIMES, method="analytic")


def test_batches_sum_the_mixing_and_the_change_of_the_state():
    """The state is the integral of Q's trace, and each batch has α = 1/4."""
    rule = written(
        initial_state=lambda units: torch.zeros(1),
        state_change=lambda s: s.field.square().sum(-1, keepdim=True),
        **{name: getattr(DECORRELATING, name) for name in ("modulation", "mixing", "shrinkage")},
    )
    pair, one = linear_pair(12, 2), np.eye(2)
    (R, Q), total = overlaps(*pair).reshape(2, 2, 2), 0
    for _ in range(8):
        M = one + (0.4 * (one - Q) + SHEAR.numpy() - 0.2 * R - 0.6 * one) / 4
        noise, total = (1.25 * one - R - R.T + Q) / 16, total + np.trace(Q) / 4
        R, Q = M @ R + one / 8, M @ Q @ M.T + (M @ R + R.T @ M.T) / 8 + one / 64 + noise
    curve = solve(*pair, rule, [2], batch_size=3)
    np.testing.assert_allclose(flat(curve)[0], np.r_[R.ravel(), Q.ravel()], atol=1e-9)
    assert curve.rule_state.item() == pytest.approx(total)


def sanger(eta):
    return written(
        modulation=lambda s: eta * s.field,
        mixing=lambda s: -eta * (s.field[..., None] * s.field[..., None, :]).tril(),
    )


def test_sangers_rule_finds_two_spikes_in_order_as_runs_do():
    size, variances = 500, torch.ones(500, dtype=torch.float64)
    variances[:2] = torch.tensor([5.0, 3.0])
    teacher, student = to.Teacher(size, 2, **LINEAR), to.Student(size, 2, **LINEAR)
    student.weight.data[:, :2] = torch.tensor([[0.3, 0.4], [0.4, -0.3]])
    inputs = to.GaussianInputs(variances)
    options = {"inputs": inputs, "replicas": 16, "seed": 0}
    result = to.Trainer(student, teacher, sanger(0.1), **options).fit(10, times=[10])
    assert_runs_follow(result, "R_matrix", "Q_matrix")
    # Rounding must not give the second unit a second copy of the first spike.
    late = solve(student, teacher, sanger(0.02), [1000], inputs=inputs)
    rest = fixed_point(student, teacher, sanger(0.02), inputs=inputs)
    for Q in (late.Q_matrix[0], rest.Q_matrix):
        np.testing.assert_allclose(Q, np.diag([5, 3]), atol=1e-6)
    assert rest.stable
    variances[:2] *= 20
    with pytest.raises(to.theory.NoTheory, match="decides which unit finds which"):
        solve(student, teacher, sanger(0.02), [1], inputs=to.GaussianInputs(variances))


def test_a_mixing_that_grows_with_n_has_no_theory():
    rule = written(modulation=error, mixing=lambda s: s.N**0.5 * s.randn(1)[..., None])
    with pytest.raises(to.theory.NoTheory, match="so large beside N"):
        solve(to.Student(500, **LINEAR), to.Teacher(500, **LINEAR), rule, [1])


def perturbation(rate):
    """Node perturbation against a running baseline. Both of its methods see the same draw."""

    def parts(s):
        xi = 0.5**0.5 * s.randn(1, name="xi")
        return 0.5 * (error(s) - xi) ** 2 - s.state, xi

    return written(
        initial_state=lambda units: torch.zeros(1),
        modulation=lambda s: -0.1 * parts(s)[0] * parts(s)[1] / 0.5,
        state_change=lambda s: rate(s) * parts(s)[0],
    )


@pytest.mark.parametrize("rate", [lambda s: 0.1 * s.N, lambda s: 400.0])
def test_a_state_that_one_example_changes_much_has_no_theory(rate):
    with pytest.raises(NoTheory, match="StatefulRule"):
        solve(*linear_pair(noise_var=0), perturbation(rate), [2])


def test_a_first_example_that_the_ode_would_cut_short_has_no_theory():
    class Tiny(AdaGrad):
        def initial_state(self, units):
            return torch.tensor([1e-4])

    with pytest.raises(NoTheory, match="StatefulRule"):
        solve(*linear_pair(), Tiny(0.1), [0.1])


def test_a_state_that_decays_keeps_its_digits():
    rule = written(
        initial_state=lambda units: torch.ones(1), modulation=error, state_change=lambda s: -s.state
    )
    assert solve(*linear_pair(), rule, [25]).rule_state.item() == pytest.approx(
        np.exp(-25), 1e-5, 0
    )


def test_units_that_start_parallel_are_parted_by_the_mixing_alone():
    (student, teacher), A = linear_pair(12, 2), SHEAR.numpy()
    student.weight.data[1] = student.weight.data[0]
    rule = written(modulation=lambda s: 0 * s.field, mixing=lambda s: SHEAR + 0 * s.Q_matrix)
    W = expm(2 * A) @ student.weight.detach().numpy()
    np.testing.assert_allclose(solve(student, teacher, rule, [2]).Q_matrix[0], W @ W.T, 1e-7)


def test_the_rates():
    found = rates(*linear_pair(), AdaGrad())
    assert [2 * found.eps_g.item(), found.rule_state.item()] == pytest.approx(adagrad(0, [2, 1]))
    pair = linear_pair(12, 2)
    found = rates(*pair, DECORRELATING).expand_dims("t")
    np.testing.assert_allclose(flat(found)[0], decorrelating(0, overlaps(*pair)), atol=1e-7)


def test_the_fixed_point_of_a_running_mean_has_its_eigenvalues():
    class Running(AdaGrad):
        def state_change(self, s):
            return error(s) ** 2 - s.state

    def velocity(y):
        return np.subtract(adagrad(0, y), [0, y[1]])

    D, b = y = root(velocity, [1, 1]).x
    expected = [*np.linalg.eigvals(approx_fprime(y, velocity)), -(b**-0.5)]  # the last is of R
    found = fixed_point(*linear_pair(), Running())
    assert [2 * found.eps_g.item(), found.rule_state.item()] == pytest.approx([D, b])
    np.testing.assert_allclose(np.sort(found.eigenvalues), np.sort(expected), 1e-5)


def test_the_fixed_point_of_a_mixing():
    pair = linear_pair(12, 2)
    expected = integrated(decorrelating, overlaps(*pair), [100])[:, 0]
    found = fixed_point(*pair, DECORRELATING).expand_dims("t")
    np.testing.assert_allclose(flat(found)[0], expected, atol=1e-8)


def rate_from_length(x):
    """On the teacher the learning rate is x/2, which is stable up to 2."""
    return written(
        initial_state=lambda units: torch.ones(1),
        modulation=lambda s: s.state * error(s),
        state_change=lambda s: x * s.field**2 - 2 * s.state,
    )


def repelling(x):
    """Near the teacher, a stretch of the unit changes at the rate 2x − 1."""
    return written(modulation=error, mixing=lambda s: x * (s.Q_matrix - 1))


@pytest.mark.parametrize(("rule_at", "limit"), [(rate_from_length, 4), (repelling, 0.5)])
def test_the_stability_limit(rule_at, limit):
    student, teacher = linear_pair(noise_var=0)
    student.initialize(teacher, R_J=0.999, Q=1.0)
    found = stability_limit(student, teacher, rule_at, 0.6 * limit, 7 * limit)
    assert found == pytest.approx(limit, 1e-4)


@pytest.mark.parametrize("mixes", [False, True])
def test_the_best_schedule_scales_neither_the_states_change_nor_the_mixing(mixes):
    pair = linear_pair(12, 2) if mixes else linear_pair()
    velocity, start = (decorrelating, overlaps(*pair)) if mixes else (adagrad, [2, 1])

    def final(factor):
        y = solve_ivp(lambda t, y: velocity(t, y, factor(t)), (0, 3), start, rtol=1e-7).y[:, -1]
        return (2 - 2 * y[0] - 2 * y[3] + y[4] + y[7] if mixes else y[0]) / 2

    def of_knots(logs):
        return final(lambda t: np.exp(np.interp(np.log1p(t), [0, np.log(4)], logs)))

    least = minimize(of_knots, [0, 0], tol=1e-4, options={"eps": 1e-4}).fun
    best = optimal_schedule(*pair, DECORRELATING if mixes else AdaGrad(), 3, max_factor=5, knots=2)
    assert final(lambda t: float(best.factor(torch.tensor(t)))) == pytest.approx(least, 3e-3)


def test_runs_scatter_as_predicted_with_slow_variables_and_a_mixing():
    rule = written(
        initial_state=lambda units: torch.tensor([1.0, 0, 0]),
        modulation=lambda s: 0.5 * error(s) / s.state[..., :1].sqrt(),
        state_change=lambda s: torch.cat([error(s)[..., :1] ** 2, error(s)], -1) - s.state,
        mixing=lambda s: DECORRELATING.mixing(s) - 0.3 * s.field[..., None] ** 2,
    )
    options = {"replicas": (count := 2048), "seed": 0, "fluctuations": True}
    result = to.Trainer(*linear_pair(1000, 2), rule, **options).fit(1, times=[1])
    for name in ("eps_g", "R_matrix", "Q_matrix", "rule_state"):
        runs, predicted = result.simulation[name].isel(t=-1), result.theory[f"{name}_std"][-1]
        np.testing.assert_allclose(runs.std("replica"), predicted, 4 / (2 * count) ** 0.5)
        assert predicted.dims == runs.dims[1:]


def test_a_named_draw_is_shared_within_a_learner_and_not_between_two():
    """f = δ ξ²/4 has the mean δ/4, ⟨f²⟩ = 3 δ²/16, and between the learners ⟨f f′⟩ = δ δ′/16."""
    rule = written(modulation=lambda s: error(s) * s.randn(1, "xi") * s.randn(1, "xi") / 4)
    student, teacher = linear_pair(12, noise_var=0)
    curve = solve({"a": student, "b": copy.deepcopy(student)}, teacher, rule, [2])
    R, own, between = 1 - np.exp(-1 / 2), 2 * np.exp(-1 + 3 / 8), 2 * np.exp(-1 + 1 / 8)
    cosine = (between + 2 * R - 1) / (own + 2 * R - 1)
    assert [2 * curve.eps_g[0, 0], curve.cosine_between[0, 0, 1]] == pytest.approx([own, cosine])


def test_a_vanished_unit_is_followed_only_if_it_takes_no_share_of_another():
    pair, still = linear_pair(12, 2), lambda s: 0 * s.field
    first = pair[0].weight.detach().norm(dim=1).mean().item()
    curve = solve(*pair, written(modulation=still, mixing=lambda s: -50 * torch.eye(2)), [6])
    assert np.log(curve.l.item() / first) == pytest.approx(-300)
    with pytest.raises(NoTheory, match="below 1e-200"):
        solve(*pair, written(modulation=still, mixing=lambda s: SHEAR - 50 * torch.eye(2)), [6])
