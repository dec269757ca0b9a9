"""`fixed_point` and `stability_limit` for batches, covariances, clusters and several learners."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from theory_cases import Formula, N, ensemble, made, pair

import torchonline as to
from torchonline.theory import NoTheory, fixed_point, solve, stability_limit

LEVELS = np.array([0.5, 1.0, 3.0])
UNEVEN = to.GaussianInputs(torch.tensor(LEVELS).repeat(N // 3))
POWER_LAW = to.GaussianInputs(3 / torch.arange(1.0, N + 1, dtype=torch.float64) ** 0.5)
PUPIL = {"learns_from": {"b": "a"}}


def close(expected):
    return pytest.approx(expected, rel=1e-5)


def drawn(activation="linear", spherical=False, **teacher):
    student = to.Student(N, activation=activation, spherical=spherical, **made(1))
    return student, to.Teacher(N, activation=activation, **teacher, **made())


def on_clusters(activation="linear"):
    clusters = to.Clusters(torch.randn(3, N, **made()) / N**0.5, [1.0, -1.0, 1.0], variances=0.5)
    return drawn(activation)[0], clusters


def with_readout():
    student = to.Student(N, activation="linear", readout=[0.5], **made(1))
    return student, to.Teacher(N, activation="linear", readout="sum", **made())


def two(student, teacher):
    other = to.Student(N, activation=student.activation, **made(5))
    return {"a": student, "b": other}, teacher


def limit_of_batches_on_levels(alpha):
    """A mode keeps (1 − αηλ)² of its error and gains αη²λ times the whole, which must balance."""
    return brentq(lambda eta: np.mean(eta * LEVELS / (2 - alpha * eta * LEVELS)) - 1, 0.1, 1)


@pytest.mark.parametrize(
    ("modules", "options", "expected"),
    [
        (lambda: drawn(noise_var=0.1), {"batch_size": 30}, 2 / (1 + 30 / N)),
        (drawn, {"batch_size": 2}, 2 / (1 + 2 / N)),
        (drawn, {"inputs": UNEVEN}, 2 / LEVELS.mean()),
        (drawn, {"inputs": POWER_LAW}, 2 / np.mean(3 / np.arange(1, N + 1) ** 0.5)),
        (drawn, {"inputs": UNEVEN, "batch_size": 30}, limit_of_batches_on_levels(0.5)),
        (on_clusters, {}, 2 / 0.5),
    ],
    ids=["batches", "short batches", "levels", "a power law", "batches on levels", "clusters"],
)
def test_the_largest_stable_rate_of_a_linear_unit(modules, options, expected):
    found = stability_limit(*modules(), to.GradientRule, 0.9 * expected, 30, **options)
    assert found == close(expected)


def test_a_limit_for_a_pupil_whose_rate_starts_at_zero():
    """At 0 the pupil's eigenvalues are 0 too, and must not be left out later."""

    def rule_at(x):
        return {"a": to.GradientRule(1), "b": to.GradientRule(x)}

    assert stability_limit(*two(*drawn()), rule_at, 0, 50, **PUPIL) == close(2)


def test_adatron_keeps_its_limit_in_batches_and_scales_it_with_the_mean_variance():
    options = {"batch_size": 30, "inputs": UNEVEN}
    assert stability_limit(*drawn("sign"), to.AdaTron, 1.5, 20, **options) == close(
        3 / LEVELS.mean()
    )


def test_a_bracket_may_start_without_momentum():
    def rule_at(beta):
        return to.Momentum(to.GradientRule(1 + 2 * beta), beta)

    assert stability_limit(*drawn(), rule_at, 0, 0.9) == close(0.5)


@pytest.mark.parametrize(("eta", "batch"), [(0.5, 30), (0.55, 120), (0.5, 120)])
def test_the_eigenvalues_of_batches_are_logarithms(eta, batch):
    point, alpha = (
        fixed_point(*drawn(noise_var=0.1), to.GradientRule(eta), batch_size=batch),
        batch / N,
    )
    assert point.eps_g.item() == close(0.05 * eta / (2 - eta * (1 + alpha))) and point.stable
    factors = sorted([1 - alpha * eta, (1 - alpha * eta) ** 2 + alpha * eta**2], key=abs)
    with np.errstate(divide="ignore"):
        expected = np.log(np.abs(factors)) / alpha + 1j * np.angle(factors) / alpha
    np.testing.assert_allclose(
        point.eigenvalues[::-1], expected, 0, point.eigenvalue_error_estimate
    )
    assert point.eigenvalue_error_estimate < 1e-8


def test_a_binned_spectrum_has_only_eigenvalues_that_the_whole_one_has():
    size, eta = 400, 0.5
    variances = 20 / np.arange(1, size + 1) ** 0.7
    modules = pair(1, "linear", n=size, noise_var=0.1)
    point = fixed_point(*modules, to.GradientRule(eta), inputs=to.GaussianInputs(variances))
    scatter = np.diag(-2 * eta * variances) + eta**2 * np.outer(variances, variances) / size
    whole = np.r_[-eta * variances, np.linalg.eigvalsh(scatter)]
    found = point.eigenvalues.values
    assert np.abs(found[:, None] - whole).min(1).max() <= point.eigenvalue_error_estimate < 1e-6
    assert found[0] == close(whole.max()) and point.stable


GRADIENT, PERCEPTRON = to.GradientRule(0.4), to.PerceptronRule(1.0)
SETTLING = {
    "a pupil": (
        lambda: two(*drawn(noise_var=0.1)),
        to.GradientRule(1),
        PUPIL | {"vote": ["a", "b"]},
    ),
    "a pupil in batches on levels": (
        lambda: two(*drawn(noise_var=0.1)),
        GRADIENT,
        PUPIL | {"batch_size": 40, "inputs": UNEVEN},
    ),
    "a pupil on clusters": (lambda: two(*on_clusters()), GRADIENT, PUPIL | {"batch_size": 60}),
    "two perceptrons": (lambda: two(*ensemble(count=2)), PERCEPTRON, {}),
    "momentum, an average and drift in batches": (
        lambda: drawn(drift=0.1),
        to.Averaged(to.Momentum(GRADIENT, 0.8), 0.3),
        {"batch_size": 60, "observe": {"T": lambda o: o.T[..., 0, 0]}},
    ),
    "a sphere in batches on a power law": (
        lambda: drawn("sign", spherical=True),
        PERCEPTRON,
        {"batch_size": 60, "inputs": POWER_LAW},
    ),
}


@pytest.mark.parametrize("name", SETTLING)
def test_the_steady_state_is_that_of_a_long_solve(name):
    modules, rule, options = SETTLING[name]
    point = fixed_point(*modules(), rule, **options)
    late = solve(*modules(), rule, [300 if rule is PERCEPTRON else 100], **options).isel(t=0)
    assert point.stable and point.error_estimate < 1e-6
    for variable in (x for x in late.data_vars if not x.endswith("_error")):
        np.testing.assert_allclose(point[variable], late[variable], rtol=1e-5, atol=1e-8)


def test_the_place_on_a_line_of_steady_states_is_the_one_that_is_reached():
    modules, rule = with_readout(), to.GradientRule(0.3, readout_eta=0.3)
    point = fixed_point(*modules, rule, inputs=POWER_LAW)
    assert point.Q.item() == close(solve(*modules, rule, [300], inputs=POWER_LAW).Q.item())


def test_endless_lengths():
    """Hebbian learning ends along ⟨label x⟩, whatever the batch."""
    student, teacher = drawn("sign")
    point = fixed_point(student, teacher, to.Hebbian(1), inputs=UNEVEN, batch_size=30)
    first, second, third = (
        np.tile(LEVELS, 20) ** k @ teacher.weight[0].numpy() ** 2 for k in (1, 2, 3)
    )
    assert point.R_J.item() == close(second / math.sqrt(first * third))
    assert math.inf == point.Q and point.time == "t/l" and point.stable

    student, clusters = on_clusters("sign")
    point = fixed_point(*two(student, clusters), to.Hebbian(1))
    student.weight.data = (clusters.labels.reshape(1, 3) @ clusters.means).clone()
    assert point.eps_g.values == close(
        [solve(student, clusters, to.Hebbian(1), [0]).eps_g.item()] * 2
    )

    point = fixed_point(*ensemble(count=2), to.AdaTron(1), batch_size=60)
    early, late = solve(*ensemble(count=2), to.AdaTron(1), [119, 120], batch_size=60).l.values
    assert point.Q == 0 and point.eigenvalues[0].item() == close(math.log(late / early))


def test_equal_sign_students_would_part_at_once():
    student, teachers = ensemble(count=2)
    with pytest.warns(UserWarning, match="stays at an unstable state"):
        point = fixed_point({"a": student, "b": copy.deepcopy(student)}, teachers, PERCEPTRON)
    assert point.eigenvalues[0] == math.inf and point.eigenvalue_error_estimate < 1e-6


def test_what_has_no_answer():
    def committee(units):
        shape = {"activation": "erf", "readout": "sum"}
        return to.Student(N, units, **shape, **made(1)), to.Teacher(N, units, **shape, **made())

    logistic = Formula(lambda s: 0 * s.field, g=lambda s: 2.2 * s.readout * (1 - s.readout))
    refused = {
        "oscillate": lambda: fixed_point(*with_readout(), logistic, batch_size=N),
        r"student\['a'\] changes for ever, so that the learners settle on different": lambda: (
            fixed_point(*two(*ensemble(count=2)), {"a": to.Hebbian(1), "b": PERCEPTRON})
        ),
        r"student\['b'\] is still growing": lambda: fixed_point(
            *two(*drawn()), {"a": GRADIENT, "b": to.GradientRule(3)}
        ),
        "drifts under a covariance": lambda: fixed_point(*drawn(drift=1), GRADIENT, inputs=UNEVEN),
        "a data set": lambda: fixed_point(*drawn(), GRADIENT, inputs=torch.ones(5, N)),
        "2,420 overlaps, and": lambda: fixed_point(*committee(40), GRADIENT),
        "overlaps over the spectrum's modes": lambda: fixed_point(
            *committee(15), GRADIENT, inputs=POWER_LAW
        ),
        "Jacobians of 610 overlaps": lambda: stability_limit(
            *committee(20), to.GradientRule, 0.1, 1
        ),
    }
    for words, ask in refused.items():
        with pytest.raises(NoTheory, match=words):
            ask()
