"""The mean of an error function has its exact value, within an error that is small."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats
from torch.nn import functional

import torchonline as to
from torchonline.dynamics.building import build_model
from torchonline.dynamics.config import Config
from torchonline.dynamics.integrals.means import Sampling
from torchonline.dynamics.measures import measure
from torchonline.dynamics.state import State

N = 12
AXES = torch.eye(N, dtype=torch.float64)
LINEAR = {"activation": "linear"}


def pair(units, angle, length=1.0, **shape):
    """Each student unit is turned by `angle` from its teacher's, towards an axis of its own."""
    student, teacher = (
        kind(N, units, dtype=torch.float64, **shape or LINEAR) for kind in (to.Student, to.Teacher)
    )
    teacher.weight.copy_(AXES[:units])
    turned = np.cos(angle) * AXES[:units] + np.sin(angle) * AXES[units : 2 * units]
    student.weight.data.copy_(length * turned)
    return student, teacher


class Still(to.Rule):
    def modulation(self, s):
        return 0 * s.field


def at_start(modules, function=None, **options):
    errors = None if function is None else {"own": function}
    trainer = to.Trainer(*modules, Still(), errors=errors, theory=None, backend="torch", **options)
    return trainer.fit(0, times=1).simulation.isel(replica=0, t=0)


def assert_within(found, name, exact, share):
    error = found[name + "_error"].values
    assert (abs(found[name].values - exact) <= error).all()
    assert (error <= share * np.abs(exact)).all()


def class_error(output, target):
    return output.argmax(-1) != target.argmax(-1)


def opposite(output, target):
    return (output * target < 0).double().mean(-1)


def half_square(output, target):
    return 0.5 * (output - target).square().sum(-1)


def close(output, target):
    return (output - target)[:, 0].abs() < 1e-4


def parity(field):
    return to.sgn(field.prod(-1, keepdim=True))


def not_compiled(output, target):
    return torch.special.i0(0 * output[:, 0]) * opposite(output, target)


WINDOW = special.erf(1e-4 / np.sqrt(4 - 4 * np.cos(0.7)))
CASES = {
    "a thin wedge": (pair(1, 1e-5), opposite, 1e-5 / np.pi, 1e-5),
    "a narrow window": (pair(1, 0.7), close, WINDOW, 1e-5),
    "a far tail": (pair(1, np.pi / 2), lambda o, t: (o - t)[:, 0] > 7, special.erfc(3.5) / 2, 1e-5),
    "a heavy tail": (pair(1, 1, 6), lambda o, t: o[:, 0].exp(), np.exp(18), 1e-5),
    "a singularity": (pair(1, 1), lambda o, t: o[:, 0].abs().log(), -0.6351814227307, 1e-5),
    "float32": (pair(1, 1), lambda o, t: half_square(o.float(), t.float()), 1 - np.cos(1), 1e-5),
    "thin wedges in four fields": (pair(2, 1e-6), opposite, 1e-6 / np.pi, 0.01),
    "a narrow window in four fields": (pair(2, 0.7), close, WINDOW, 0.01),
    "a function that runs on torch": (pair(2, 0.003), not_compiled, 0.003 / np.pi, 0.01),
}


@pytest.mark.parametrize("name", CASES)
def test_a_mean_has_its_closed_form(name):
    modules, function, exact, share = CASES[name]
    assert_within(at_start(modules, function), "own", exact, share)


def beside(level, x):
    return torch.stack([torch.full_like(x, level), x], -1)


# Functions that vanish far from 0, with their integrals.
PEAKS = {
    "kinks": (lambda x: functional.hardsigmoid(x + 1) - functional.hardsigmoid(x - 1), 2),
    "a maximum": (lambda x: beside(0.7, 1.7 - x * x).amax(-1) - 0.7, 4 / 3),
    "a branch cut": (lambda x: torch.atan2(1e-30 * (1 - x * x), 0 * x - 1) + np.pi, 4 * np.pi),
    "two bends": (lambda x: torch.tanh(x + 1) - torch.tanh(x - 1), 4),
    "a bend of a square": (lambda x: 2 ** (-x * x), np.sqrt(np.pi / np.log(2))),
}


@pytest.mark.parametrize("name", PEAKS)
def test_a_narrow_peak_is_found_whatever_it_is_made_of(name):
    (peak, area), width = PEAKS[name], 1e-6
    found = at_start(pair(1, np.pi / 3), lambda o, t: peak(((o - t)[:, 0] - 0.37) / width))
    assert_within(found, "own", area * width * stats.norm.pdf(0.37), 1e-4)


@pytest.mark.parametrize(
    ("peak", "area"), [(lambda x: 1 - x.tanh() ** 2, 2), (lambda x: 1 / x.cosh(), np.pi)]
)
def test_a_long_student_makes_any_peak_narrow(peak, area):
    found = at_start(pair(1, 1.0, 1e5), lambda output, target: peak(output[:, 0]))
    assert_within(found, "own", area / 1e5 * stats.norm.pdf(0), 1e-4)


@settings(max_examples=8)
@given(
    st.sampled_from(["linear", "erf", "relu"]),
    st.sampled_from([1, 3]),
    st.floats(0.01, 3.1),
    st.sampled_from([0.1, 1, 300]),
)
def test_the_squared_error_is_eps_g(activation, units, angle, length):
    found = at_start(pair(units, angle, length, activation=activation), half_square)
    assert_within(found, "own", found.eps_g.item(), 1e-4 if units == 1 else 0.01)
    assert "eps_g_error" not in found


def test_a_parity_machine_has_its_closed_form():
    for angle in (0.5, 1e-3):
        exact = (1 - (1 - 2 * angle / np.pi) ** 3) / 2
        assert_within(at_start(pair(3, angle, head=parity)), "eps_g", exact, 0.01)


def test_a_curved_boundary_states_what_its_lines_may_miss():
    modules = pair(2, 0, 1 + 1e-6, head=lambda u: to.sgn(u.square().sum(-1, keepdim=True) - 2))
    assert_within(at_start(modules), "eps_g", np.exp(-1 / (1 + 1e-6) ** 2) - np.exp(-1), 0.03)


@pytest.mark.parametrize(
    ("classes", "length", "share"), [(2, 4.4, 1e-5), (3, 4.4, 0.01), (3, 7, 0.01)]
)
def test_the_class_error_on_distant_clusters(classes, length, share):
    def wrong(z):
        return -np.expm1((classes - 1) * special.log_ndtr(z + length)) * stats.norm.pdf(z)

    clusters = to.Clusters(length * AXES[:classes], torch.eye(classes))
    found = at_start((pair(classes, 0)[0], clusters), class_error)
    assert_within(found, "own", integrate.quad(wrong, -15, 10, epsabs=0)[0], share)


def test_a_mean_that_does_not_exist_is_nan_with_the_cause():
    for units, function in [(1, lambda o, t: o[:, 0] ** -2), (2, lambda o, t: o[:, 0].log())]:
        with pytest.warns(UserWarning, match="own is NaN where its mean over the inputs cannot"):
            found = at_start(pair(units, 1), function)
        assert np.isnan(found.own) and np.isnan(found.own_error) and np.isfinite(found.eps_g)


@pytest.fixture(scope="module", params=[1, 2], ids=["quadrature", "sampling"])
def replicas(request):
    """A model, and states `[t, replica]` that are alike, unlike, and not finite."""
    student, teacher = pair(request.param, 0.1)
    model = build_model(Config(student, teacher, Still(), errors={"own": opposite}))
    noise = torch.randn(3, 6, request.param, N, generator=torch.Generator().manual_seed(0))
    weights = (
        student.weight.detach() + noise * torch.tensor([1, 1, 1, 1, 300, 1])[:, None, None] / 300
    )
    state = State(*model.span.split(weights), np.empty((3, 6, 0)))
    state.coordinates[1, 0] = np.nan
    angles = np.arccos(state.coordinates.diagonal(0, -2, -1) / np.sqrt(state.Q))
    return model, state, angles.mean(-1) / np.pi


def test_each_replica_has_its_own_mean_whatever_the_chunks(replicas):
    model, state, exact = replicas
    found, is_alive = measure(model, state), np.isfinite(exact)
    assert np.array_equal(np.isfinite(found["own"]), is_alive)
    assert (abs(found["own"] - exact) <= found["own_error"])[is_alive].all()
    assert (found["own_error"] <= 0.01 * exact)[is_alive].all()
    for part in (np.s_[1:2], np.s_[2:, :3]):
        for name, value in measure(model, state[part]).items():
            assert np.array_equal(value, found[name][part], equal_nan=True), name


def test_fixed_lines_give_a_slope_across_jumps(replicas):
    model, state, _ = replicas
    both = State.stack(
        [state[0, 0], State(state[0, 0].coordinates, 1.000001 * state[0, 0].scatter, np.empty(0))]
    )
    angles = np.arccos(both.coordinates.diagonal(0, -2, -1) / np.sqrt(both.Q)).mean(-1) / np.pi
    found = measure(model, both, Sampling(2**13, tolerance=1e-10))["own"]
    assert np.diff(found) == pytest.approx(np.diff(angles), rel=0.02)
