"""The closed forms against reference values, the papers' own ODEs, searches and recursions."""

import math
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.optimize import minimize_scalar

from torchonline.theory.papers import hara, utsumi

ENSEMBLE = {"count": 10, "cosine": 0.7, "mutual_cosine": 0.49}
NODE = {"eta": 0.1, "units": 3, "perturbation_var": 0.01}
TIMES = np.array([1.0, 10.0, 50.0])
ROOT = math.sqrt(2 * math.pi)

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def integrate(flow, start, t_max):
    return solve_ivp(
        flow, (0, t_max), start, method="DOP853", rtol=1e-12, atol=1e-14, dense_output=True
    ).sol


def sign_model(rule, eta, cosines, mutual, t_max):
    """Utsumi's eqs. 30–32 as printed, one equation for each member: (r_BkJ…, r_J, l)."""

    def flow(_, y):
        r_bj, r_j, l = y[:-2], y[-2], y[-1]
        if rule == "hebbian":
            fv, fy, fu, ff = 2 * mutual.mean(1), 2 * cosines.mean(), 2 * r_bj.mean() / l, 1
        else:
            fv, fy, fu = mutual.mean(1) - r_bj / l, cosines.mean() - r_j / l, r_bj.mean() / l - 1
            ff = np.arccos(np.clip(r_bj / l, -1, 1)).mean() / math.pi
        return [*(eta * fv / ROOT), eta * fy / ROOT, eta * fu / ROOT + eta**2 * ff / (2 * l)]

    return integrate(flow, [0.0] * (len(cosines) + 1) + [1.0], t_max)


def uniform(count, cosine, mutual_cosine):
    return np.full(count, cosine), np.where(np.eye(count), 1.0, mutual_cosine)


def perceptron_curve(eta, t_max, **ensemble):
    solution = sign_model("perceptron", eta, *uniform(**ensemble), t_max)
    return lambda t: np.arccos(solution(t)[-2] / solution(t)[-1]) / math.pi


def search(function, low, high):
    """The minimum on a grid, refined between the best point's neighbours."""
    grid = np.linspace(low, high, 2001)
    best = int(np.argmin(function(grid)))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    return minimize_scalar(function, bounds=bounds, options={"xatol": 1e-11})


@st.composite
def ensembles(draw):
    count, cosine = draw(st.integers(2, 50)), draw(st.floats(0.05, 1))
    low, share = (count * cosine**2 - 1) / (count - 1), draw(st.floats(0, 1))
    return {"count": count, "cosine": cosine, "mutual_cosine": low + share * (1 - low)}


class TestHebbian:
    def test_error_covers_every_cosine(self):
        errors = utsumi.error_from_cosine([1 + 1e-9, 0.5, 0, -0.5, -1])
        assert_allclose(errors, [0, 1 / 3, 1 / 2, 2 / 3, 1], rtol=1e-15)

    def test_reference_values(self):
        errors = utsumi.error_from_cosine(utsumi.hebbian_cosine([0, *TIMES], eta=1, **ENSEMBLE))
        assert_allclose(errors, [0.5, 0.38114702, 0.18917187, 0.12431025], atol=1e-8, rtol=0)

    def test_unlike_members_follow_the_equations(self):
        rows = np.random.default_rng(0).normal(0.7, 1, (5, 8))
        gram = np.corrcoef(rows)
        cosines, mutual = gram[0, 1:], gram[1:, 1:]
        y = sign_model("hebbian", 0.7, cosines, mutual, 50)(TIMES)
        got = utsumi.hebbian_overlaps(TIMES, eta=0.7, count=4, cosine=cosines, mutual_cosine=mutual)
        assert_allclose(got.r_BJ, y[:-2].T, rtol=1e-9)
        assert_allclose([got.R, got.Q], [y[-2], y[-1] ** 2], rtol=1e-9)

    @quick
    @given(ensembles(), st.floats(1e-3, 10))
    def test_cosine_rises_to_a_limit_free_of_eta(self, ensemble, eta):
        curve = utsumi.hebbian_cosine([0, *TIMES, 1e15], eta=eta, **ensemble)
        overlaps = utsumi.hebbian_overlaps(TIMES, eta=eta, **ensemble)
        assert (np.diff(curve) > 0).all()
        assert_allclose(curve[1:-1], overlaps.R / np.sqrt(overlaps.Q), rtol=1e-10)
        assert_allclose(curve[-1], utsumi.hebbian_steady_cosine(**ensemble), rtol=1e-10)

    def test_limits_of_the_steady_state(self):
        steady = utsumi.hebbian_steady_cosine
        assert steady(count=math.inf, cosine=0.7, mutual_cosine=0.49) == 1
        assert steady(count=math.inf, cosine=-0.3) == -1
        assert steady(count=2, cosine=0, mutual_cosine=-1) == 0
        assert_allclose(steady(count=[1, math.inf], cosine=0.7, mutual_cosine=0.64), [0.7, 0.875])
        assert steady(count=10, cosine=0.7, mutual_cosine=3.9 / 9) == pytest.approx(1, abs=1e-15)


class TestPerceptron:
    def test_the_test_equations_give_the_reference_values(self):
        errors = perceptron_curve(0.2, 50, **ENSEMBLE)(TIMES)
        assert_allclose(errors, [0.48169397, 0.29168074, 0.24944075], atol=1e-8, rtol=0)

    def test_reference_minima(self):
        found = utsumi.perceptron_minimum(eta=[0.5, 0.2, 0.1, 0.01], **ENSEMBLE)
        assert_allclose(found.eps_g, [0.238137, 0.194574, 0.164340, 0.112003], atol=1e-6, rtol=0)
        assert_allclose(found.t, [11.08, 20.85, 39.65, 414.27], atol=0.01, rtol=0)

    @pytest.mark.parametrize(
        ("eta", "count", "cosine", "mutual_cosine"),
        [(0.7, 10, 0.7, 0.49), (0.01, 3, 0.7, 0.235), (0.05, 2, 0.5, 0.9), (0.3, 4, 0.1, -0.3)],
    )
    def test_minimum_matches_a_search(self, eta, count, cosine, mutual_cosine):
        ensemble = {"count": count, "cosine": cosine, "mutual_cosine": mutual_cosine}
        best = search(perceptron_curve(eta, 25 / eta, **ensemble), 0, 25 / eta)
        found = utsumi.perceptron_minimum(eta=eta, **ensemble)
        assert found.eps_g == pytest.approx(best.fun, abs=1e-9)
        assert found.t == pytest.approx(best.x, rel=1e-3)

    @pytest.mark.parametrize(
        ("eta", "change"), [(0.85, {}), (3, {}), (0.2, {"count": 1}), (0.2, {"mutual_cosine": 1})]
    )
    def test_without_a_dip_the_minimum_is_the_steady_error(self, eta, change):
        found = utsumi.perceptron_minimum(eta=eta, **ENSEMBLE | change)
        curve = perceptron_curve(eta, 100, **ENSEMBLE | change)(np.linspace(0, 100, 500))
        assert found == (math.inf, pytest.approx(0.253183, abs=1e-6))
        assert curve.min() > found.eps_g - 1e-10

    @pytest.mark.parametrize("cosine", [0, -0.7])
    def test_useless_members_leave_the_start_as_the_minimum(self, cosine):
        assert utsumi.perceptron_minimum(eta=0.2, count=10, cosine=cosine) == (0, 0.5)

    def test_minimum_tends_to_the_hebbian_limit(self):
        found = utsumi.perceptron_minimum(eta=1e-12, **ENSEMBLE).eps_g
        limit = utsumi.error_from_cosine(utsumi.hebbian_steady_cosine(**ENSEMBLE))
        assert found == pytest.approx(limit, abs=1e-9)
        assert limit == pytest.approx(0.09934, abs=1e-5)

    @quick
    @given(ensembles(), st.floats(-5, 0.5))
    def test_minimum_lies_between_the_two_steady_states(self, ensemble, exponent):
        slow, fast = utsumi.perceptron_minimum(eta=10**exponent * np.array([1, 2]), **ensemble)[1]
        hebbian = utsumi.error_from_cosine(utsumi.hebbian_steady_cosine(**ensemble))
        assert hebbian - 1e-8 <= slow <= fast <= math.acos(ensemble["cosine"]) / math.pi

    @pytest.mark.parametrize("eta", [0.2, 2])
    def test_steady_state_is_where_the_equations_end(self, eta):
        *_, r, l = sign_model("perceptron", eta, *uniform(**ENSEMBLE), 600)(600)
        steady = utsumi.perceptron_steady_state(eta=eta, **ENSEMBLE)
        assert_allclose(steady, [math.acos(r / l) / math.pi, r / l, l**2], rtol=1e-8)

    def test_one_teacher_lengthens_the_student_for_ever(self):
        assert utsumi.perceptron_steady_state(eta=1, count=1, cosine=0.7)[1:] == (0.7, math.inf)


class TestLinear:
    def test_reference_values(self):
        errors = utsumi.linear_error(TIMES, eta=0.3, noise_var=0.1, **ENSEMBLE)
        assert_allclose(errors, [0.67067691, 0.13213650, 0.11982358], atol=1e-8, rtol=0)

    @pytest.mark.parametrize("eta", [0, 0.3, 1.5, 2, 2.1])
    def test_follows_the_equations(self, eta):
        def flow(_, y):
            r, member, q = y
            spread = 1 - 2 * member + q + 0.2
            return eta * np.array([-0.4 - r, 0.65 - member, 2 * (member - q) + eta * spread])

        r, _, q = integrate(flow, [0, 0, 1], 50)(TIMES)
        got = utsumi.linear_error(
            TIMES, eta=eta, count=2, cosine=-0.4, mutual_cosine=0.3, noise_var=0.2
        )
        assert_allclose(got, (1 - 2 * r + q) / 2, rtol=1e-8)

    @pytest.mark.parametrize("eta", [0.3, 1.9, 2, 2.5])
    @pytest.mark.parametrize(("count", "noise_var"), [(1, 0), (1, 0.1), (math.inf, 0)])
    def test_steady_error_is_the_limit(self, eta, count, noise_var):
        model = {"eta": eta, "count": count, "cosine": 0.7, "noise_var": noise_var}
        late = utsumi.linear_error(1e20, **model)
        assert_allclose(utsumi.linear_steady_error(**model), late if late < 1e15 else math.inf)

    def test_more_members_help_only_below_eta_one(self):
        eta = np.array([[0.5], [1], [1.5]])
        one, many = utsumi.linear_steady_error(eta=eta, count=[1, 10], cosine=0.7).T
        assert np.sign(np.round(many - one, 12)).tolist() == [-1, 0, 1]

    def test_keeps_digits_as_the_error_vanishes(self):
        got = utsumi.linear_error(100, eta=1, count=1, cosine=1)
        assert_allclose(got, math.exp(-100), rtol=1e-12)


class TestNodePerturbation:
    def test_reference_values(self):
        dnp, snp = hara.error(TIMES, **NODE | {"units": 8}), hara.error(TIMES, **NODE, gamma=0)
        exact = hara.finite_size_error(TIMES[:2], in_features=20, **NODE | {"eta": 0.05})
        assert_allclose(dnp, [7.8455497, 6.5860999, 3.0694596], rtol=1e-7)
        assert_allclose(snp, [2.5833427, 0.67618809, 0.010404414], rtol=1e-7)
        assert_allclose(exact, [2.7746509, 1.3744261], rtol=1e-7)

    @pytest.mark.parametrize(
        ("eta", "gamma"), [(0, 1), (0.1, 0), (0.05, 2.5), (0.25, 1), (0.3, 1), (1, 0.5)]
    )
    def test_follows_the_equations(self, eta, gamma):
        """Eqs. 16–19 for three units, as matrices."""
        unit, times = np.eye(3), np.array([0.5, 3])
        teacher, start_q = 0.8 * unit + 0.2, 0.7 * unit + 0.1
        start_r = np.array([[-0.3, 0.15, 0], [0.05, -0.3, 0], [0, 0, -0.3]])

        def flow(_, y):
            r, q = y.reshape(2, 3, 3)
            gap = teacher - r - r.T + q
            shared = (1 + gamma) * gap.trace() + 0.04 / 4 * 5 * (3 * (1 - gamma) ** 2 + 4)
            dq = eta * (r + r.T - 2 * q) + eta**2 * (2 * gap + shared * unit)
            return np.ravel([eta * (teacher - r), dq])

        r, q = integrate(flow, np.ravel([start_r, start_q]), 3)(times).reshape(2, 3, 3, -1)
        rule = {"eta": eta, "units": 3, "perturbation_var": 0.04, "gamma": gamma}
        own = hara.overlaps(times, **rule, initial_R=-0.3, initial_Q=0.8)
        cross = hara.cross_overlaps(
            times, eta=eta, T_kl=0.2, initial_R_kl=0.15, initial_R_lk=0.05, initial_Q_kl=0.1
        )
        total = hara.error(times, **rule, initial_error=3.6)
        assert_allclose([*own, *cross], [r[0, 0], q[0, 0], r[0, 1], q[0, 1]], rtol=1e-8)
        assert_allclose(total, (3 - 2 * r.trace() + q.trace()) / 2, rtol=1e-8)

    @quick
    @given(st.integers(1, 100), st.floats(0, 10))
    def test_the_residual_ends_exactly_at_the_limit(self, units, gamma):
        rule = {"units": units, "gamma": gamma, "perturbation_var": 0.01}
        limit = hara.stability_limit(units=units, gamma=gamma)
        eta = np.array([limit / 3, np.nextafter(limit, 0), limit, 1.5 * limit])
        residual = hara.residual_per_output(eta=eta, **rule)
        assert 0 < residual[0] < residual[1] < residual[2] == residual[3] == math.inf
        assert_allclose(hara.error(1e7, eta=eta[[0, 3]], **rule), units * residual[[0, 3]])

    @pytest.mark.parametrize("offset", [-1e-15, 0, 1e-15])
    def test_the_error_grows_linearly_at_the_edge(self, offset):
        got = hara.error(TIMES, **NODE | {"eta": 0.25 + offset})
        assert_allclose(got, 3 + 3 * 0.025 * 0.25**2 * TIMES, rtol=1e-12)

    def test_keeps_digits_at_small_eta(self):
        rule = NODE | {"eta": 1e-12}
        assert_allclose(hara.error(1, **rule, initial_error=0), 0.075e-24, rtol=1e-10)
        exact = hara.finite_size_error(1, in_features=1e9, **rule, initial_error=0)
        assert_allclose(exact, 0.075e-24, rtol=1e-10)
        assert_allclose(hara.overlaps(1, **rule, initial_Q=0), [1e-12, 9.05e-24], rtol=1e-10)

    def test_snp_against_dnp_at_equal_eta(self):
        snp, dnp = hara.residual_per_output(
            eta=0.01, units=[1, 3, 5, 8], perturbation_var=0.01, gamma=[[0], [1]]
        )
        assert_allclose(snp / dnp, [1.24, 1.72, 2.19, 2.87], atol=0.005)


@pytest.mark.parametrize("units", [1, 3, 8, 100])
class TestOptima:
    def test_optimal_eta_relaxes_fastest(self, units):
        rule = {"units": units, "perturbation_var": 1e-30, "gamma": 0.5}
        best = search(lambda eta: hara.error(units, eta=eta, **rule), 0, 2 / units)
        assert hara.optimal_eta(units=units, gamma=0.5) == pytest.approx(best.x, rel=1e-6)

    @pytest.mark.parametrize("share", [0.01, 0.3, 0.55, 0.65, 0.9])
    def test_optimal_gamma_has_the_least_residual(self, units, share):
        rule = {"eta": share * 2 / (units + 2), "units": units}
        best = search(lambda g: hara.residual_per_output(**rule, perturbation_var=1, gamma=g), 0, 2)
        assert hara.optimal_gamma(**rule) == pytest.approx(best.x, abs=1e-6)

    def test_optimal_gamma_at_optimal_eta_has_the_least_residual(self, units):
        def residual(gamma):
            eta = hara.optimal_eta(units=units, gamma=gamma)
            return hara.residual_per_output(eta=eta, units=units, perturbation_var=1, gamma=gamma)

        got = hara.optimal_gamma_at_optimal_eta(units=units)
        assert got == pytest.approx(search(residual, 0, 3).x, abs=1e-6)

    def test_optimal_gamma_keeps_digits_at_small_eta(self, units):
        with localcontext(prec=60):
            m, eta = Decimal(units), Decimal("1e-10")
            root = ((m**2 + 3 * m + 1) * eta**2 - 2 * (m + 1) * eta + 1).sqrt()
            printed = (2 - (2 + m) * eta - 2 * root) / (m * eta)
        got = hara.optimal_gamma(eta=[0, 1e-10], units=units)
        assert_allclose(got, [1, float(printed)], rtol=1e-15)


class TestFiniteSize:
    @quick
    @given(st.integers(1, 30), st.integers(0, 60), st.fractions(0, 3, max_denominator=16))
    def test_matches_the_recursion(self, n, steps, eta):
        def iterate(c, b):
            value = Fraction(3)
            for _ in range(steps):
                value *= 1 - 2 * eta / n + c * eta**2 * (n + 2) / n**2
                value += 3 * b * eta**2 / n
            return float(value)

        t, common = (steps + 0.3) / n, {"in_features": n, "eta": float(eta), "units": 3}
        node = hara.finite_size_error(t, **common, perturbation_var=0.5, gamma=2)
        gradient = hara.finite_size_gradient_error(t, **common, noise_var=0.25)
        assert_allclose(node, iterate(11, Fraction(35, 16)), rtol=1e-11)
        assert_allclose(gradient, iterate(1, Fraction(1, 8)), rtol=1e-11)

    def test_grows_linearly_at_its_own_edge(self):
        got = hara.finite_size_gradient_error(5, in_features=2, eta=1, noise_var=0.2)
        assert got == pytest.approx(1 + 10 * 0.1 / 2)

    def test_a_perfect_noiseless_student_stays_so_at_any_eta(self):
        assert hara.finite_size_gradient_error(1e6, in_features=9, eta=5, initial_error=0) == 0

    def test_tends_to_the_theory_as_one_over_n(self):
        n = np.array([1e4, 1e6, 1e8])
        gap = n * (hara.finite_size_error(10, in_features=n, **NODE) - hara.error(10, **NODE))
        assert gap[0] > 0.1
        assert_allclose(gap, gap[0], rtol=1e-3)

    def test_is_the_mean_of_real_runs(self):
        rng, runs, n = np.random.default_rng(0), 20_000, 5
        gap = np.full((runs, 2, n), math.sqrt(2 / n))  # teacher less student
        for _ in range(2 * n):
            x, (xi, zeta) = rng.normal(size=(runs, 1, n)), rng.normal(size=(2, runs, 2, 1))
            miss = (gap * x).sum(-1, keepdims=True)
            change = ((miss - xi) ** 2 - (miss - 0.5 * zeta) ** 2).sum(1, keepdims=True) / 2
            gap += 0.1 * change * xi * x / n
        errors = (gap**2).sum((1, 2)) / 2
        rule = {"eta": 0.1, "units": 2, "perturbation_var": 1, "gamma": 0.25}
        tolerance = 4 * errors.std() / math.sqrt(runs)
        assert abs(errors.mean() - hara.finite_size_error(2, in_features=n, **rule)) < tolerance
        assert abs(errors.mean() - hara.error(2, **rule)) > tolerance


CALLS = [
    (utsumi.error_from_cosine, {"R_J": 0.3}),
    (utsumi.hebbian_cosine, {"t": 2, "eta": 0.2, **ENSEMBLE}),
    (utsumi.hebbian_steady_cosine, ENSEMBLE),
    (utsumi.perceptron_steady_state, {"eta": 0.2, **ENSEMBLE}),
    (utsumi.perceptron_minimum, {"eta": 0.2, **ENSEMBLE}),
    (utsumi.linear_error, {"t": 2, "eta": 0.2, "noise_var": 0.1, **ENSEMBLE}),
    (utsumi.linear_steady_error, {"eta": 0.2, "noise_var": 0.1, **ENSEMBLE}),
    (hara.error, {"t": 2, "gamma": 1, "initial_error": 2, **NODE}),
    (hara.overlaps, {"t": 2, "gamma": 1, "initial_R": 0.1, "initial_Q": 1, **NODE}),
    (hara.cross_overlaps, {"t": 2, "eta": 0.2}),
    (hara.residual_per_output, NODE),
    (hara.stability_limit, {"units": 3, "gamma": 1}),
    (hara.optimal_eta, {"units": 3, "gamma": 1}),
    (hara.optimal_gamma, {"eta": 0.1, "units": 3}),
    (hara.optimal_gamma_at_optimal_eta, {"units": 3}),
    (hara.finite_size_error, {"t": 2, "in_features": 20, **NODE}),
    (hara.finite_size_gradient_error, {"t": 2, "in_features": 20, "eta": 1, "noise_var": 0.1}),
]


@pytest.mark.parametrize(("function", "given"), CALLS, ids=[call[0].__name__ for call in CALLS])
class TestEveryArgument:
    def test_scalars_give_floats_and_arrays_broadcast(self, function, given):
        def fields(result):
            return result if isinstance(result, tuple) else (result,)

        scalars = fields(function(**given))
        assert {type(value) for value in scalars} == {float}
        for name, value in given.items():
            arrays = fields(function(**given | {name: np.full((2, 1), value)}))
            assert_allclose(arrays, [np.full((2, 1), x) for x in scalars], strict=True)

    @pytest.mark.parametrize("bad", [math.nan, -2.0])
    def test_a_bad_value_is_named(self, function, given, bad):
        for name in given:
            with pytest.raises(ValueError, match=name):
                function(**given | {name: bad})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: utsumi.hebbian_steady_cosine(count=[2, 10], cosine=0.7, mutual_cosine=0.3),
            r"count=10 .*0\.3 .*0\.433333 ≤ mutual_cosine ≤ 1",
        ),
        (
            lambda: utsumi.perceptron_minimum(eta=1, count=math.inf, cosine=0.7, mutual_cosine=0.4),
            r"0\.49 ≤ mutual_cosine ≤ 1",
        ),
        (
            lambda: utsumi.hebbian_overlaps(1, eta=1, count=10, cosine=0.7, mutual_cosine=0.3),
            r"0\.433333 ≤ mutual_cosine ≤ 1",
        ),
        (lambda: utsumi.hebbian_steady_cosine(count=2.5, cosine=0.7), "count .* whole .*2.5"),
        (lambda: utsumi.linear_steady_error(eta=0, **ENSEMBLE), "eta must be greater than 0"),
        (lambda: hara.optimal_gamma(eta=0.4, units=3), r"eta must be below .* 0\.4"),
        (lambda: hara.optimal_eta(units=math.inf), "units must be a whole number"),
        (lambda: hara.overlaps(1, **NODE, initial_R=2), "initial_Q must be at least .* 4"),
        (lambda: hara.error(TIMES, **NODE, gamma=[0, 1]), r"t \(3,\), gamma \(2,\)"),
    ],
)
def test_errors_say_what_is_allowed(call, message):
    with pytest.raises(ValueError, match=message):
        call()
