"""The closed forms for ReLU units, wrapped rules, and a theory that ends early."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import assert_mean
from scipy.special import ndtr
from theory_cases import Formula, committee, density, own_gradient, pair

import torchonline as to
from torchonline._support.gaussian.orthants import Orthants
from torchonline.theory import NoTheory, solve


def legendre(low, high, count=48):
    nodes, weights = np.polynomial.legendre.leggauss(count)
    half = (np.asarray(high) - low)[..., None] / 2
    return np.asarray(low)[..., None] + half * (1 + nodes), half * weights


def by_quadrature(rows):
    """Over the wedge in which both gates are open, then over a's own part from its kink on."""
    L = np.linalg.cholesky(rows @ rows.T)
    angle, arcs = legendre(np.arctan2(L[1, 1], L[1, 0]) - np.pi / 2, np.pi / 2)
    radius, rings = legendre(0.0, 9.0)
    plane = radius[:, None, None] * np.stack([np.cos(angle), np.sin(angle)], -1)
    a, b = plane @ L[2, :2], plane @ L[3, :2]
    z, weights = legendre((-a / L[2, 2]).clip(-9, 9), 9.0, 80)
    mean = (b[..., None] + L[3, 2] * z) / L[3, 3]
    of_b = L[3, 3] * (mean * ndtr(mean) + density(mean))
    inner = ((a[..., None] + L[2, 2] * z) * of_b * density(z) * weights).sum(-1)
    return (rings * radius * density(radius)) @ inner @ arcs / np.sqrt(2 * np.pi)


@given(st.integers(0, 10**6))
def test_four_fields_match_plain_quadrature(seed):
    rows = np.random.default_rng(seed).standard_normal((4, 9))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    found = Orthants(rows[None]).gated_products(2)[0, 0, 1, 2, 3]
    assert found == pytest.approx(by_quadrature(rows), abs=1e-9)


@given(st.integers(0, 10**6), st.sampled_from([0, 1e-12, 1e-8, 1e-5, 1e-2]))
def test_fields_in_a_plane_even_if_almost_parallel_or_opposite(seed, apart):
    first = np.random.default_rng(seed).uniform(0, 2 * np.pi, 3)
    angles = np.r_[first, first[0] + apart, first[1] + np.pi + apart]
    edges = np.sort(np.r_[angles + np.pi / 2, angles - np.pi / 2] % (2 * np.pi))
    phi, weights = (x.ravel() for x in legendre(edges, np.r_[edges[1:], edges[0] + 2 * np.pi], 16))
    h = np.cos(phi - angles[:, None])
    gate, relu = h > 0, h.clip(0)
    expected = np.einsum("ip,jp,ap,bp,p->ijab", gate, gate, relu, relu, weights) / np.pi
    found = Orthants(np.stack([np.cos(angles), np.sin(angles)], 1)[None]).gated_products(5)[0]
    np.testing.assert_allclose(found, expected, atol=2e-8)


def test_one_unit_matches_the_rule_integrated_numerically():
    modules = pair(1, "relu", R_J=-0.3, Q=0.5)
    curve = solve(*modules, to.GradientRule(1.2), [0.5, 2])
    assert curve.method == "analytic"
    np.testing.assert_allclose(
        curve.eps_g, solve(*modules, own_gradient(1.2), [0.5, 2]).eps_g, 1e-5
    )


@pytest.mark.parametrize("start", ["apart", "zero", "zero in batches"])
@pytest.mark.usefixtures("without_error_estimate")
def test_two_layers_with_noise_meet_the_simulation(start):
    student, teacher = committee(kind="relu", noise_var=0.1, n=1000)
    student.weight.data *= start == "apart"
    options = {"replicas": 200, "seed": 0, "batch_size": 500 if "batches" in start else 1}
    rule = to.GradientRule(0.6, readout_eta=0.3)
    result = to.Trainer(student, teacher, rule, **options).fit(4, times=3)
    assert result.theory.method == "analytic"
    for name in ("eps_g", "Q_matrix", "R_matrix", "readout"):
        assert_mean(result.simulation[name], result.theory[name], floor=2e-4)


def test_a_committee_gets_past_its_plateau():
    modules = committee(0.5 * np.eye(2), 0.02 * np.eye(2), noise_var=0, kind="relu")
    curve = solve(*modules, to.GradientRule(0.1), [60, 300])
    assert curve.eps_g[0] > 0.06 and curve.eps_g[1] < 0.002 and curve.error_estimate < 1e-6


def test_a_wide_committee_takes_sample_points_unless_asked():
    shape = {"activation": "relu", "readout": "mean"}
    job = to.Student(60, 11, **shape), to.Teacher(60, 1, **shape), to.GradientRule(1), [0.05]
    sampled, exact = solve(*job), solve(*job, method="analytic")
    assert sampled.method == "numeric"
    assert abs(sampled.eps_g - exact.eps_g) < sampled.error_estimate


@pytest.mark.parametrize("kind", ["erf", "relu"])
def test_wrappers_keep_the_closed_forms(kind):
    modules, rule = committee(kind=kind), to.GradientRule(0.5)
    wrapped = to.Averaged(to.WeightDecay(to.Scheduled(rule, lambda t: 1 + 0 * t), 0.0), 1)
    curve = solve(*modules, wrapped, [2], method="analytic")
    np.testing.assert_allclose(curve.eps_g, solve(*modules, rule, [2]).eps_g, rtol=1e-8)


@pytest.mark.parametrize("theory", ["auto", "numeric"])
def test_a_trainer_keeps_the_part_before_the_updates_become_too_rare(theory, recwarn):
    def f(s):
        return (s.target - s.output) * ((s.field - 1).abs() < torch.where(s.t < 3, 100, 1e-6))

    modules, rule = pair(2, "linear", noise_var=0.1), Formula(f)
    result = to.Trainer(*modules, rule, theory=theory).fit(6, times=13)
    kept = result.theory.eps_g.dropna("t")
    assert 1 <= kept.t[-1] <= 3 and result.theory.sizes["t"] == 13
    assert f"after t = {kept.t[-1]:g}" in result.theory_note and "too rare" in result.theory_note
    assert len(recwarn) == (theory == "numeric")
    np.testing.assert_allclose(kept, 0.1 + 1.9 * np.exp(-kept.t), rtol=1e-3)


def test_a_trainer_keeps_the_part_that_is_certain_enough(monkeypatch):
    monkeypatch.setattr("torchonline.theory.convergence._LIMIT", 3e-5)
    modules, rule = pair(1, "linear"), own_gradient(1)
    with pytest.raises(NoTheory, match="uncertain"):
        monkeypatch.setattr(
            "torchonline.theory.convergence._shares", lambda x, e, _: e / x.curves**2
        )
        solve(*modules, rule, np.arange(21))
    result = to.Trainer(*modules, rule).fit(20, times=21)
    kept = result.theory.eps_g.dropna("t")
    assert 2 < len(kept) < 21 and f"after t = {kept.t[-1]:g}" in result.theory_note
    np.testing.assert_allclose(kept, np.exp(-kept.t), rtol=1e-6)
