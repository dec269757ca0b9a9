"""Points and weights for the standard normal distribution in many dimensions."""

import itertools
import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from .adaptive import Unresolved


def sparse_grid_size(dimensions: int, level: int) -> int:
    return math.comb(2 * dimensions + level, level)


def sparse_grid(dimensions: int, level: int) -> tuple[np.ndarray, np.ndarray]:
    """Smolyak's combination of Gauss–Hermite rules, exact up to the degree 2 level + 1."""
    points = [np.zeros((1, dimensions))]
    weights = [np.array([(-1.0) ** level * math.comb(dimensions - 1, level)])]
    for count in range(1, min(level, dimensions) + 1):
        axes = np.array(list(itertools.combinations(range(dimensions), count)))
        for levels in itertools.product(range(1, level + 1), repeat=count):
            if (spare := level - sum(levels)) < 0:
                continue
            factor = (-1) ** spare * math.comb(dimensions - 1, spare)
            rules = [zip(*gauss_hermite(k + 1), strict=True) for k in levels]
            for choice in itertools.product(*rules):
                block = np.zeros((len(axes), dimensions))
                np.put_along_axis(block, axes, np.array([node for node, _ in choice]), 1)
                points.append(block)
                weights.append(np.full(len(axes), factor * math.prod(w for _, w in choice)))
    return np.concatenate(points), np.concatenate(weights)


@cache
def gauss_hermite(order: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights of this order for one standard normal."""
    nodes, weights = hermegauss(order)
    return nodes, weights / weights.sum()


def product_grid(
    orders: tuple[int, ...], least_weight: float, most_points: float
) -> tuple[np.ndarray, np.ndarray]:
    """A product of Gauss–Hermite rules of these orders, without the points below `least_weight`."""
    points, weights = np.empty((1, 0)), np.ones(1)
    for order in orders:
        nodes, factors = gauss_hermite(order)
        old, new = np.nonzero(np.outer(weights, factors) >= least_weight)
        if len(old) > most_points:
            raise Unresolved("its grid is too large")
        points, weights = np.column_stack([points[old], nodes[new]]), weights[old] * factors[new]
    weights = weights / weights.sum()
    return points / np.sqrt(np.einsum("n,nd->d", weights, points**2)), weights


def sobol_size(count: int, blocks: int, dimensions: int) -> int:
    """The size that each of `blocks` blocks needs, for at least `count` points in all."""
    return 2 ** int(np.ceil(np.log2(max(count / blocks, 256, 16 * dimensions))))


def sobol_blocks(
    blocks: int,
    size: int,
    dimensions: int,
    mirrored: slice,
    seed: int,
    shuffled: Sequence[np.ndarray] = (),
) -> np.ndarray:
    """Scrambled Sobol points of equal weight, `[blocks, size, dimensions]`; `size` is a power of 2.

    Each block has exact first and second moments, and is symmetric under a change of sign of
    the axes `mirrored`. Each set of axes in `shuffled` gets its own random order of the points.
    """
    from scipy.special import ndtri
    from scipy.stats import qmc

    source = qmc.Sobol(dimensions, seed=np.random.default_rng(seed), bits=32)
    half = ndtri(np.stack([source.random(size // 2) for _ in range(blocks)]) + 2.0**-33)
    for number, axes in enumerate(shuffled):
        order = np.random.default_rng([seed, number, 2]).permutation(size // 2)
        half[..., axes] = half[..., axes][:, order]
    image = half.copy()
    image[..., mirrored] *= -1
    points = np.concatenate([half, image], 1)
    points -= points.mean(1, keepdims=True)
    values, vectors = np.linalg.eigh(np.einsum("bni,bnj->bij", points, points) / size)
    whitening = np.einsum("bik,bk,bjk->bij", vectors, values**-0.5, vectors)
    return np.einsum("bni,bij->bnj", points, whitening)
