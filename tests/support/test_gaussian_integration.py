"""Quadrature and cubature against the moments of the normal law."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr

from torchonline._support.gaussian import adaptive, cubature

EDGES = np.linspace(-8, 8, 9)


def integrals(function, count=1):
    def integrand(nodes):
        return adaptive.IntegrandValues(function(nodes.points, nodes.owners[:, None])[None])

    nodes, values, *_ = adaptive.refine(integrand, np.tile(EDGES, (count, 1)), 1e-10)
    return adaptive.totals(nodes, values, count)[0]


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.floats(-4, 4), min_size=1, max_size=5))
def test_jumps_and_kinks_anywhere(places):
    at = np.array(places)
    jumps = integrals(lambda z, i: np.cos(z) + (z > at[i]), len(at))
    np.testing.assert_allclose(jumps, np.exp(-0.5) + ndtr(-at), atol=3e-9, rtol=0)
    kinks = integrals(lambda z, i: np.maximum(z - at[i], 0), len(at))
    expected = adaptive.normal_density(at) - at * ndtr(-at)
    np.testing.assert_allclose(kinks, expected, atol=3e-9, rtol=0)


def test_a_staircase():
    steps = np.arange(-80, 81) / 10
    expected = (steps**2 * (ndtr(steps + 0.05) - ndtr(steps - 0.05))).sum()
    assert integrals(lambda z, i: np.round(z, 1) ** 2)[0] == pytest.approx(expected, abs=1e-8)


def test_a_function_that_is_rough_everywhere_is_refused():
    with pytest.raises(adaptive.Unresolved):
        integrals(lambda z, i: np.sin(1e9 * z))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(1, 7), st.integers(1, 3), st.lists(st.integers(0, 6), max_size=7))
def test_sparse_grids_are_exact_to_their_degree(dimensions, level, factors):
    powers = np.bincount(np.array(factors[: 2 * level + 1], int) % dimensions, minlength=dimensions)
    expected = math.prod(0 if p % 2 else math.prod(range(1, p, 2)) for p in powers)
    points, weights = cubature.sparse_grid(dimensions, level)
    assert len(points) == cubature.sparse_grid_size(dimensions, level)
    assert weights @ (points**powers).prod(1) == pytest.approx(expected, abs=1e-10)


def test_a_product_grid_drops_only_what_has_no_weight():
    points, weights = cubature.product_grid((20, 20, 2), 1e-12, 1e4)
    assert len(points) < 20 * 20 * 2
    value = weights @ (np.cos(points[:, 0] + points[:, 1]) * points[:, 2] ** 2)
    assert value == pytest.approx(np.exp(-1), abs=1e-9)


def test_sobol_blocks_have_exact_moments_and_their_symmetry():
    blocks = cubature.sobol_blocks(3, 1024, 4, slice(2, 4), seed=0)
    for points in blocks:
        np.testing.assert_allclose(points.T @ points / 1024, np.eye(4), atol=1e-12)
        np.testing.assert_allclose(points[:512] * [1, 1, -1, -1], points[512:], atol=1e-12)
        assert (points[:, 0] > 1).mean() == pytest.approx(ndtr(-1), abs=5e-3)
    assert not np.allclose(blocks[0], blocks[1])
