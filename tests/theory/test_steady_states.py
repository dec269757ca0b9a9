"""`fixed_point` and `stability_limit`, against closed forms and tabulated values."""

import math

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import erf
from theory_cases import Formula, committee, ensemble, margin_rule, own_adatron, own_gradient, pair

import torchonline as to
from torchonline.theory import NoTheory, fixed_point, solve, stability_limit

either_gradient = pytest.mark.parametrize("gradient", [to.GradientRule, own_gradient])
either_adatron = pytest.mark.parametrize("adatron", [to.AdaTron, own_adatron])


def close(expected):
    return pytest.approx(expected, rel=1e-5)


@either_gradient
def test_an_erf_unit_on_its_teacher(gradient):
    point = fixed_point(*pair(1, "erf"), gradient(1))
    root = math.sqrt(3) * math.pi
    assert point.eigenvalues.values == close([-2 / (3 * root), 4 / 5**0.5 / math.pi**2 - 4 / root])
    assert point.stable and point.eps_g < 1e-12 and "t" not in point.coords
    assert stability_limit(*pair(1, "erf"), gradient, 3, 20) == close(math.pi * math.sqrt(5 / 3))


@either_gradient
def test_a_committees_plateau_and_its_escape_rate(gradient):
    modules = committee(0.5 * np.eye(2), 1e-4 * np.eye(2), noise_var=0)
    point = fixed_point(*modules, gradient(0.5), after=100)
    assert point.R_matrix.values.ravel() == close([0.4143942] * 4)
    assert point.Q_matrix.values[0] == close([0.3677197, 0.3253855])
    assert point.eps_g.item() == close(0.01464485) and not point.stable
    assert point.eigenvalues[0].item() == close(0.0316182) and point.eigenvalues[1].real < 0


def test_identical_units_rest_on_another_saddle():
    modules = committee(np.full((2, 2), 0.5), np.full((2, 2), 0.1), noise_var=0)
    point = fixed_point(*modules, to.GradientRule(0.5), after=100)
    assert point.eps_g.item() == close(0.01467702)
    np.testing.assert_allclose(point.eigenvalues[:3], [0.0343412, 0.0041269, 0.0004637], atol=2e-7)


@pytest.mark.parametrize("kind", ["erf", "relu"])
def test_without_after_it_passes_the_plateau(kind):
    modules = committee(0.5 * np.eye(2), 1e-3 * np.eye(2), noise_var=0.01, kind=kind)
    point = fixed_point(*modules, to.GradientRule(1))
    assert point.stable and point.R_J > 0.9  # it is 0.7 on the plateau
    assert point.eps_g.item() == close(solve(*modules, to.GradientRule(1), [2000]).eps_g.item())


@pytest.mark.parametrize("rule", [to.Hebbian(2), Formula(lambda s: 2.0 * s.target)])
def test_a_length_that_grows_for_ever(rule):
    point = fixed_point(*ensemble(), rule)
    assert point.R_J.item() == close(0.9516985) and point.stable and point.time == "t/l"
    assert point.Q == point.R == point.l == math.inf
    assert point.eigenvalues[0].item() == close(-2 * 0.5868657)


@either_adatron
def test_a_length_that_decays_for_ever(adatron):
    point = fixed_point(*ensemble(), adatron(1))
    assert point.eps_g.item() == close(0.208609) and point.Q == point.R == 0 and point.stable
    assert point.eigenvalues[0].item() == close(-0.0679644) and point.time == "t"


@pytest.mark.parametrize("rule", [to.PerceptronRule(0.5), margin_rule(0.5, 0)])
def test_the_perceptron_rule_under_an_ensemble(rule):
    point = fixed_point(*ensemble(), rule)
    assert [point.R_J.item(), point.l.item()] == close([0.7, 0.5 * 0.8684345])


def test_power_laws_end_on_the_teacher():
    point = fixed_point(*pair(), to.PerceptronRule(1))
    assert point.eps_g == 0 and math.inf == point.Q and point.stable
    point = fixed_point(*pair(), to.AdaTron(1))
    assert point.eps_g == 0 and point.stable
    assert point.Q.item() == close(solve(*pair(), to.AdaTron(1), [1e7]).Q.item())


@either_adatron
def test_a_limit_that_no_eigenvalue_shows(adatron):
    assert stability_limit(*pair(), adatron, 2, 20) == close(3)


@settings(max_examples=8)
@given(st.floats(0.01, 1.9), st.floats(0, 1), st.floats(0, 0.5), st.floats(0, 0.5))
def test_a_linear_unit_with_noise_decay_and_drift(eta, noise, decay, drift):
    modules = pair(1, "linear", noise_var=noise, drift=drift)
    point = fixed_point(*modules, to.WeightDecay(to.GradientRule(eta), decay))
    R, fall = eta / (eta + decay + drift), 2 * (eta + decay) - eta**2
    Q = (2 * eta * R + eta**2 * (1 - 2 * R + noise)) / fall
    assert [point.R.item(), point.Q.item()] == close([R, Q])
    assert sorted(point.eigenvalues.values.real) == close(sorted([-fall, -eta - decay - drift]))


@either_gradient
def test_the_error_estimate_covers_the_distance_from_the_closed_form(gradient):
    point = fixed_point(*pair(1, "linear", noise_var=0.1), gradient(0.5))
    assert abs(point.eps_g.item() - 1 / 60) <= point.error_estimate < 1e-7
    assert abs(point.eigenvalues - [-0.5, -0.75]).max() <= point.eigenvalue_error_estimate < 1e-9


def test_a_steady_state_is_saved_and_read_back(tmp_path):
    rule = to.Momentum(to.GradientRule(0.5), 1 - 1 / 60)
    point = fixed_point(*pair(1, "linear", noise_var=0.1), rule)
    assert point.eigenvalues.imag.any() and f"{point.attrs['stable']}" == "True"
    point.to_netcdf(tmp_path / "point.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "point.nc"), point)


def test_long_searches_show_their_progress(capsys, monkeypatch):
    monkeypatch.setattr("torchonline._support.messages._PATIENCE", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    modules = pair(1, "linear", noise_var=0.1)
    stability_limit(*modules, to.GradientRule, 1, 3)
    to.theory.optimal_schedule(*modules, to.GradientRule(1), 10, max_factor=1, knots=1)
    shown = capsys.readouterr().err
    for words in ("Following the ODE", "Following the steady state", "Searching for a schedule"):
        assert words in shown


def test_momentum_an_average_and_a_sphere():
    rule = to.Averaged(to.Momentum(to.GradientRule(0.5), 0.9), 0.1)
    for modules, own in (
        (pair(1, "linear", noise_var=0.1), rule),
        (pair(student={"spherical": True}), to.PerceptronRule(1)),
    ):
        point, late = fixed_point(*modules, own), solve(*modules, own, [400]).isel(t=0)
        assert point.stable and (point.eigenvalues.real < -0.05).all()
        for name in (x for x in late.data_vars if not x.endswith("_error")):
            np.testing.assert_allclose(point[name], late[name], rtol=1e-6)


def test_a_refusal_names_a_tolerance_that_gives_the_limit():
    with pytest.raises(NoTheory, match=r"near 3, to within 0\.0001%; tolerance=2e-05 would accept"):
        stability_limit(*pair(), to.AdaTron, 2.8, 20, tolerance=1e-6)
    assert stability_limit(*pair(), to.AdaTron, 2.8, 20, tolerance=2e-5) == close(3)


def test_the_limit_of_node_perturbation_on_an_erf_unit_from_sample_points():
    """A very long student learns only from small fields, where the teacher's output is 0."""
    u, (z, weights) = np.linspace(-12, 12, 601)[:, None], np.polynomial.hermite_e.hermegauss(20)
    f = (erf(u / 2**0.5) ** 2 - erf((u + 0.1 * z) / 2**0.5) ** 2) / 2 * z / 0.1
    expected = -2 * (f * u @ weights).sum() / (f**2 @ weights).sum()
    modules = pair(1, "erf", R_J=0.9, Q=3.0)
    limit = stability_limit(*modules, lambda eta: to.SNP(eta, 0.01), 1.8, 9, tolerance=0.2)
    assert limit == pytest.approx(expected, rel=0.2)


def test_a_steady_state_that_runs_off_to_infinity():
    assert stability_limit(*pair(1, "linear", noise_var=0.1), to.GradientRule, 0, 100) == close(2)
    limit = stability_limit(*pair(3, "linear"), lambda eta: to.DNP(eta, 0.01), 0.01, 1)
    assert limit == close(to.theory.hara.stability_limit(units=3, gamma=1))


def test_the_erf_units_second_steady_state_runs_off_where_it_diverges():
    limit = stability_limit(*pair(1, "erf"), to.GradientRule, 5, 100)
    assert limit == close(math.pi / math.asin(1 / 3))


def test_the_width_of_the_bracket_does_not_matter():
    assert stability_limit(*pair(1, "erf"), to.GradientRule, 0, 1000) == close(4.055779)
    for bracket in ((0.1, 1e12), (1.9999, 2.1)):
        limit = stability_limit(*pair(1, "linear", noise_var=0.1), to.GradientRule, *bracket)
        assert limit == close(2)


def test_a_steady_state_that_meets_a_saddle():
    """With f = 0 and this shrinkage, dl/dt = l (x − ½ − (l − 1)²), which has no root below ½."""

    def rule_at(x):
        return Formula(lambda s: 0 * s.field, lambda s: (s.Q.sqrt() - 1) ** 2 + 0.5 - x)

    student, teacher = committee([[4.0]], [[2.0]], noise_var=0, kind="linear")
    assert stability_limit(student, teacher, rule_at, 0.6, 0.44) == close(0.5)


def test_a_spare_unit_that_vanishes_does_not_stall_the_ode():
    modules = committee([[1, 0], [0, 0.5]], [[0.3], [0.1]], noise_var=0)
    point = fixed_point(*modules, to.GradientRule(1.5))
    np.testing.assert_allclose(point.Q_matrix, [[1, 0], [0, 0]], atol=1e-7)


def test_a_small_error_under_a_long_teacher():
    student, teacher = pair(1, "linear", noise_var=0.1)
    teacher.weight *= 1e4
    assert fixed_point(student, teacher, to.GradientRule(0.5)).eps_g.item() == pytest.approx(
        1 / 60, rel=1e-7
    )


def test_the_bracket_may_run_downwards():
    def rule_at(decay):
        return to.WeightDecay(to.GradientRule(3), decay)

    assert stability_limit(*pair(1, "linear"), rule_at, 4, 0) == close(1.5)


def test_what_has_no_answer():
    modules, rule = pair(1, "linear", noise_var=0.1), to.GradientRule(1)
    scheduled = to.Scheduled(rule, lambda t: 1 / (1 + t))
    refused = {
        "still growing": lambda: fixed_point(*modules, to.GradientRule(2.5)),
        r"reads s\.t": lambda: fixed_point(*modules, scheduled),
        "none near the state": lambda: fixed_point(*pair(), to.Hebbian(1), after=5),
        "cease to matter": lambda: fixed_point(*pair(), to.Averaged(to.Hebbian(1), 1)),
        "WeightRule": lambda: fixed_point(*modules, to.WeightPerturbation(0.1, 0.01)),
        r"stable at all \d+ values that were tried": lambda: stability_limit(
            *modules, to.GradientRule, 0.5, 1.5
        ),
        r"reads s\.t,": lambda: stability_limit(*modules, lambda x: scheduled, 0.5, 1.5),
        "does not converge": lambda: stability_limit(
            *modules, lambda x: to.GradientRule(1 if x < 1.2 else 3), 1, 2
        ),
    }
    for words, ask in refused.items():
        with pytest.raises(NoTheory, match=words):
            ask()
    with pytest.raises(ValueError, match="after must be at least 0"):
        fixed_point(*modules, rule, after=-1)
    with pytest.raises(TypeError, match="rule_at must be a function"):
        stability_limit(*modules, rule, 1, 2)
    with pytest.raises(ValueError, match="tolerance must be between"):
        stability_limit(*modules, to.GradientRule, 1, 3, tolerance=0)
    with pytest.raises(ValueError, match="must differ"):
        stability_limit(*modules, to.GradientRule, 1, 1)


def test_a_start_on_an_unstable_state_is_announced():
    student, teacher = committee([[1.0]], [[1.0]], noise_var=0, kind="linear")
    with pytest.warns(UserWarning, match="stays at an unstable state"):
        assert not fixed_point(student, teacher, to.GradientRule(3)).stable


@pytest.mark.parametrize(("slope", "centre"), [(0.0, 2.27), (0.3, 4.1)])
def test_a_narrow_unstable_range_is_not_stepped_over(slope, centre):
    """A linear unit is unstable where its rate passes 2, which is for 0.02 of this bracket of 6."""

    def rate(x):
        base = 1 + slope * (x - 1) / 1.7
        return base + (2.03 - base) * math.exp(-(((x - centre) / 0.06) ** 2))

    first = brentq(lambda x: rate(x) - 2, centre - 0.2, centre)
    modules = pair(1, "linear", noise_var=0.1)
    assert stability_limit(*modules, lambda x: to.GradientRule(rate(x)), 1, 7) == close(first)


def test_stable_is_left_out_where_the_eigenvalues_do_not_decide_it():
    on_teacher = committee([[1.0]], [[1.0]], noise_var=0, kind="linear")
    pair_of_units = committee([[0.3, 0.2], [0.2, 0.3]], [[0.5], [0.5]], 0.3, "relu")
    assert not fixed_point(*pair_of_units, to.GradientRule(0.3), after=60).stable
    for modules, rule, after in (
        (on_teacher, to.GradientRule(2 + 2e-7), 0),
        (pair_of_units, own_gradient(0.3), 60),
    ):
        with pytest.warns(UserWarning, match="too near 0"):
            assert "stable" not in fixed_point(*modules, rule, after=after).attrs


def test_spare_units_that_creep_on_have_no_final_overlaps():
    modules = committee(np.diag([1, 0.5]), [[0.3], [-0.4]], noise_var=0, kind="relu")
    with pytest.warns(UserWarning, match="have not settled are NaN"):
        point = fixed_point(*modules, to.GradientRule(0.5))
    assert point.eps_g < 1e-12 and point.Q_matrix.isnull().all()


@pytest.mark.parametrize("eta", [1e-3, 1e-5])
def test_a_slow_perceptron_on_a_sphere_rests_beside_its_teacher(eta):
    """Its angle rests where η²θ/π = 2ηθ²/√(2π), to the first order."""
    point = fixed_point(*pair(student={"spherical": True}), to.PerceptronRule(eta))
    expected = eta / math.sqrt(2 * math.pi) / math.pi
    assert abs(point.eps_g - expected) <= point.error_estimate + eta * expected < 0.01 * expected
